"""How long `Model.session()` takes to run each zoo model, against onnxruntime on the original file.

`python -m benchmarks.session [--enable PASS] [NAME...]`. Both sessions have default options and one thread,
and take turns. Each figure is the median over the rounds of our processor time over the original's.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial

import ingest
from ingest.runtime import FATAL_ONLY, import_onnxruntime
from tests.support import zoo
from tests.support.registries import add

SECONDS = 6
FEWEST_ROUNDS = 10


def seconds(run) -> float:
    start = time.thread_time()
    run()
    return time.thread_time() - start


def one_thread():
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
    return options


def taking_turns(runs) -> tuple[float, float]:
    """The seconds for the first of two runs, and the second's share of them."""
    rounds, end = [], time.monotonic() + SECONDS
    while len(rounds) <= FEWEST_ROUNDS or time.monotonic() < end:
        step = -1 if len(rounds) % 2 else 1
        rounds.append([*map(seconds, runs[::step])][::step])
    del rounds[0]  # the first run allocates
    return statistics.median(old for old, _ in rounds), statistics.median(new / old for old, new in rounds)


def measure(name: str, enable: tuple[str, ...]) -> tuple[float, float]:
    """The original's seconds for a run, and our share of them."""
    with tempfile.TemporaryDirectory() as folder:
        add(registry := ingest.Registry(folder), zoo.path(name), options=ingest.Options(enable=enable))
        original = import_onnxruntime().InferenceSession(zoo.path(name), one_thread())
        sessions = original, registry.open("m").session(one_thread())
        return taking_turns([partial(session.run, None, zoo.feeds(name)[-1]) for session in sessions])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=zoo.NAMES)
    parser.add_argument("--enable", action="append", default=[], metavar="PASS")
    arguments = parser.parse_args()
    print("| model | original, ms | `session()` over the original |\n| --- | ---: | ---: |")
    for name in arguments.names:
        original, share = measure(name, tuple(arguments.enable))
        print(f"| {name} | {original * 1e3:.3g} | {share:.3f} |", flush=True)


if __name__ == "__main__":
    main()
