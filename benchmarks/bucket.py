"""A registry in a bucket against plain transfers: `python -m benchmarks.bucket MINIO [ROUNDS]`.

MINIO is the server's program, which runs on loopback. The plain transfers use obstore, with all files at once
and a large download in parallel ranges. Each of ours should take at most 1.5 times as long, in 400 MB.
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import Contender, race, ratio
from tests.support import zoo
from tests.support.buckets import BUCKET, make_bucket, minio, s3_variables
from tests.support.running import CLI

TARGET, MOST_BYTES = 1.5, 400e6
EXPORTED = "kokoro"

CLIENT = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from obstore.store import from_url
store, path = from_url(sys.argv[1], client_options={"allow_http": True}), Path(sys.argv[2])
"""
UPLOAD = "list(ThreadPoolExecutor(16).map(lambda file: store.put(file.name, file), path.glob('*.onnx')))"
DOWNLOAD = """
path.parent.mkdir()
size, step, file = store.head(path.name)["size"], 16 << 20, os.open(path, os.O_WRONLY | os.O_CREAT)
def part(start): os.pwrite(file, store.get_range(path.name, start=start, end=min(start + step, size)), start)
list(ThreadPoolExecutor(4).map(part, range(0, size, step)))
"""


def main(program: str, rounds: str = "5") -> int:
    (models,) = {zoo.path(name).parent for name in zoo.NAMES}
    is_met, url = True, f"s3://{BUCKET}"
    with tempfile.TemporaryDirectory() as name, minio(program, folder := Path(name)) as address:
        make_bucket(address)
        out = folder / "out"  # it has the cache too, so each export is cold
        os.environ.update(s3_variables(address), ONNX_INGEST_CACHE_DIR=str(out / "cache"))

        def plain(script: str, *arguments: object) -> list[object]:
            return [sys.executable, "-c", CLIENT + script, *arguments]

        adding = [
            Contender("onnx-ingest", [*CLI, "add", models, "--registry", url + "/registry-{run}"], out),
            Contender("obstore", plain(UPLOAD, url + "/plain-{run}", models)),
        ]
        target = out / f"{EXPORTED}.onnx"
        export = [*CLI, "export", EXPORTED, target, "--original", "--registry", f"{url}/registry-0"]
        exporting = [
            Contender("onnx-ingest", export, out),
            Contender("obstore", plain(DOWNLOAD, f"{url}/plain-0", target), out),
        ]
        for title, (ours, theirs) in {
            "the zoo": adding,
            f"`export {EXPORTED} --original`": exporting,
        }.items():
            race([ours, theirs], int(rounds))
            is_met &= ratio(ours, theirs) <= TARGET and ours.peak_bytes <= MOST_BYTES
            figures = (
                f"{one.label} {one.median:.2f} s, {one.peak_bytes / 1e6:.0f} MB" for one in (ours, theirs)
            )
            print(f"{title}: {'; '.join(figures)}; ratio {ratio(ours, theirs):.2f}", flush=True)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
