"""The serving side: `python -m benchmarks.serving MINIO [ROUNDS]`.

It measures the event loop's longest stall under AsyncRegistry, each round in a new process with an empty
cache, and how soon `onnx-ingest follow` switches after a promotion.
"""

import asyncio
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ingest

MOST_STALL, MOST_DELAY = 0.1, 3.0
LARGE, SMALL, NODES = "kokoro", "magika", 100_000


async def _graph(registry, out):
    return await (await registry.open("graph")).graph()


async def _original(registry, out):
    await (await registry.open(LARGE)).export(out / "original.onnx", original=True)


async def _export(registry, out):
    await (await registry.open(LARGE)).export(out / "exported.onnx")


async def _stream(registry, out):
    [file] = await (await registry.open(LARGE)).original_files()
    assert sum([len(chunk) async for chunk in file.chunks()]) == file.size


async def _session(registry, out):
    return await (await registry.open(LARGE)).session()


WORK = {
    "the original exported, and the graph opened": (_original, _graph),
    "the IR exported, and the graph opened": (_export, _graph),
    "the original as a stream": (_stream,),
    "a session (no target)": (_session,),
}


async def _stalls(url: str, out: Path, title: str) -> dict[str, float]:
    """What the work has returned is still there at the full collection, as it would be in a server."""
    registry, longest, began = ingest.AsyncRegistry(url, cache_dir=out / "cache"), 0.0, time.perf_counter()
    working = asyncio.gather(*(work(registry, out) for work in WORK[title]))
    while not working.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before)
    working.result()
    ended = time.perf_counter()
    gc.collect()
    return {"stall": longest, "seconds": ended - began, "collection": time.perf_counter() - ended}


def _measure_stalls(url: str, folder: Path, rounds: int) -> bool:
    is_met = True
    for title in WORK:
        runs = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=folder) as out:
                command = [sys.executable, "-m", "benchmarks.serving", "--child", url, out, title]
                runs.append(json.loads(subprocess.check_output(command)))
        stalls = [run["stall"] for run in runs]
        seconds, collection = (
            statistics.median(run[key] for run in runs) for key in ("seconds", "collection")
        )
        is_met &= "no target" in title or max(stalls) <= MOST_STALL
        print(
            f"{title}: {seconds:.2f} s; the longest stall {statistics.median(stalls) * 1000:.0f} ms, at worst"
            f" {max(stalls) * 1000:.0f} ms; a full collection afterwards {collection * 1000:.0f} ms",
            flush=True,
        )
    return is_met


def _measure_switches(registry: ingest.Registry, folder: Path, rounds: int, cli: list[str]) -> bool:
    """Versions 1 to 3 of `served` are small, and each promotion is to one that the link has no folder of."""

    def delay(change) -> float:
        time.sleep(rng.random())  # any moment between two polls
        change()
        began = time.perf_counter()
        assert json.loads(follower.stdout.readline())["status"] == "switched"
        return time.perf_counter() - began

    rng = random.Random(0)
    registry.alias("served@1", "prod")
    command = [
        *cli,
        "follow",
        "served@prod",
        folder / "link",
        "--original",
        "--json",
        "--registry",
        registry.url,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
        try:
            follower.stdout.readline()
            refs = (f"served@{(turn + 1) % 3 + 1}" for turn in range(4 * rounds))
            small = [delay(lambda ref=ref: registry.alias(ref, "prod")) for ref in refs]
            large = delay(lambda: registry.alias("served@4", "prod"))
            back = [delay(lambda: registry.rollback("served", "prod")) for _ in range(2 * rounds)][1::2]
        finally:
            follower.terminate()
    print(f"a switch to a model of 3 MB: {statistics.median(small):.2f} s, at worst {max(small):.2f} s")
    print(f"to {LARGE}, with its download: {large:.2f} s")
    print(f"a rollback to {LARGE}: {statistics.median(back):.2f} s, at worst {max(back):.2f} s")
    return max(*small, *back) <= MOST_DELAY


def main(program: str, rounds: str = "5") -> int:
    import onnx

    from benchmarks import synth
    from tests.support import zoo
    from tests.support.buckets import BUCKET, make_bucket, minio, s3_variables
    from tests.support.clouds import hide_clouds
    from tests.support.running import CLI

    def add(source: Path, name: str, *flags: str) -> None:
        command = [*CLI, "add", source, "--name", name, "--registry", url, *flags]
        subprocess.run(command, check=True, capture_output=True)

    url = f"s3://{BUCKET}/registry"
    with tempfile.TemporaryDirectory() as name, minio(program, folder := Path(name)) as address:
        make_bucket(address)
        hide_clouds(os.environ)
        os.environ.update(s3_variables(address), ONNX_INGEST_CACHE_DIR=str(folder / "cache"))
        synth.chain(folder / "graph.onnx", NODES * 116 // 100)  # of which parsing makes some into constants
        add(folder / "graph.onnx", "graph", "--no-simplify")
        add(zoo.path(LARGE), LARGE)
        for number in range(3):
            (small := onnx.load(zoo.path(SMALL))).doc_string = str(number)
            onnx.save(small, folder / f"{number}.onnx")
            add(folder / f"{number}.onnx", "served")
        add(zoo.path(LARGE), "served")
        registry = ingest.Registry(url)
        size, nodes = registry.open(LARGE).manifest.logical_bytes, registry.open("graph").manifest.nodes
        print(f"{LARGE} has {size / 1e6:.0f} MB, and the graph's IR {nodes:,} nodes")
        are_met = (
            _measure_stalls(url, folder, int(rounds)),
            _measure_switches(registry, folder, int(rounds), CLI),
        )
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    if sys.argv[1] == "--child":
        print(json.dumps(asyncio.run(_stalls(sys.argv[2], Path(sys.argv[3]), sys.argv[4]))))
    else:
        sys.exit(main(*sys.argv[1:]))
