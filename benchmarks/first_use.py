"""What the check of tensors adds to opening a session from a folder.

`python -m benchmarks.first_use [NAME]`. Each round starts a process that checks and one with `verify=False`,
and times the first two sessions in each. The figures are medians.
"""

import statistics
import subprocess
import sys
import tempfile

import ingest
from tests.support import zoo
from tests.support.registries import add

ROUNDS = 21
TWO_SESSIONS = """
import sys, time
import ingest, ingest.registry.session, ingest.runtime

ingest.runtime.import_onnxruntime()
for _ in range(2):
    start = time.perf_counter()
    ingest.Registry(sys.argv[1], verify=sys.argv[2] == "True").open("m").session()
    print(time.perf_counter() - start)
"""


def main() -> None:
    seconds = {True: [], False: []}
    with tempfile.TemporaryDirectory() as folder:
        add(ingest.Registry(folder), zoo.path(sys.argv[1] if sys.argv[1:] else "minilm"))
        for _ in range(ROUNDS):
            for verify, rounds in seconds.items():
                printed = subprocess.check_output([sys.executable, "-c", TWO_SESSIONS, folder, str(verify)])
                rounds.append([*map(float, printed.split())])
    print("| `verify` | first session, ms | second |\n| --- | ---: | ---: |")
    for verify, rounds in seconds.items():
        first, second = (statistics.median(column) * 1e3 for column in zip(*rounds, strict=True))
        print(f"| `{verify}` | {first:.0f} | {second:.0f} |")


if __name__ == "__main__":
    main()
