"""What questions about a zoo cost: `python -m benchmarks.catalogue MINIO [EARLIER]`.

MINIO is the server's program, which runs on loopback behind a proxy that counts requests and delays each.
EARLIER is a checkout of release 0.2.0, whose `list` is timed beside ours. Each model has weights of its own.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import ingest
from benchmarks.timing import Contender, race, ratio
from tests.support.buckets import Proxy, make_bucket, minio, new_url, running, s3_variables
from tests.support.clouds import hide_clouds
from tests.support.registries import add, layers
from tests.support.running import CLI

MODELS, LABELLED, LATENCY = 1000, 100, 0.03
ON_DISK = (1000, 10_000, 100_000)
CONDITIONS = {"few": "parameters > 1000 AND name LIKE '%777'", "all": "parameters > 1000"}

Result = tuple[str, bool]
"""A line of the report, and whether it meets its target."""


def fill(registry: str, folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        (folder / f"model{number}.onnx").write_bytes(layers(number).SerializeToString())
    subprocess.run([*CLI, "add", folder, "--registry", registry], check=True, capture_output=True)
    shutil.rmtree(folder)


def in_bucket(program: str, folder: Path) -> Iterator[Result]:
    def cost(title: str, url: str, *command: str, most: float = float("inf"), cold: bool = False) -> Result:
        if cold:
            shutil.rmtree(folder / "cache")
        proxy.requests.clear()
        start = time.perf_counter()
        subprocess.run([*CLI, *command, "--registry", url], check=True, capture_output=True)
        count = len(proxy.requests)
        return f"{title}: {count:,} requests, {time.perf_counter() - start:.1f} s", count <= most

    with minio(program, folder) as address, running(proxy := Proxy(address)) as front:
        make_bucket(address)
        hide_clouds(os.environ)
        os.environ.update(s3_variables(address))
        fill(zoo := new_url(), folder / "zoo", MODELS)
        registry, long = ingest.Registry(zoo), ingest.Registry(new_url())
        for number in range(LABELLED):
            registry.alias(f"model{number}", "prod")
        for number in range(MODELS):
            add(long, layers(number))
        os.environ.update(s3_variables(front))
        proxy.before = lambda method, key: time.sleep(LATENCY)
        yield cost("the first `list --json`", zoo, "list", "--json", most=1.4 * MODELS, cold=True)
        yield cost("a repeated `list --json`", zoo, "list", "--json", most=15)
        yield cost("the first `list NAME --json`", zoo, "list", "model7", "--json", most=15, cold=True)
        yield cost("the same, of 1,000 versions", long.url, "list", "m", "--json", most=15, cold=True)
        for command in ("gc", "verify"):
            yield cost(f"`{command}` of 1,000 models", zoo, command)
            yield cost(f"`{command}` of 1,000 versions", long.url, command)


def in_folder(earlier: str | None, folder: Path) -> Iterator[Result]:
    each = {}
    for count in ON_DISK:
        fill(registry := str(folder / str(count)), folder / "zoo", count)
        ours = [
            Contender(f"{label} rows", [*CLI, "list", "--where", condition, "--registry", registry])
            for label, condition in CONDITIONS.items()
        ]
        start = time.perf_counter()
        subprocess.run([*CLI, "list", "--registry", registry], check=True, capture_output=True)
        yield f"the first `list` of {count:,} models: {time.perf_counter() - start:.2f} s", True
        old = ["env", "-C", earlier, f"PYTHONPATH={earlier}", sys.executable, "-m", "workers.cli", "list"]
        theirs = [Contender("0.2.0", [*old, "--registry", registry])] if earlier else []
        race([*ours, *theirs], 5)
        for one in ours:
            each[count, one.label] = one.median / count
            line = (
                f"`list --where` of {count:,}, {one.label}: {one.median:.2f} s, {one.peak_bytes / 1e6:.0f} MB"
            )
            line += "".join(f", {ratio(one, other):.2f} of 0.2.0's {other.median:.2f} s" for other in theirs)
            is_quick = count != 10_000 or all(ratio(one, other) <= 1 / 3 for other in theirs)
            yield line, is_quick and each[count, one.label] <= each[ON_DISK[0], one.label]


def main(program: str, earlier: str | None = None) -> int:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    is_met = True
    with tempfile.TemporaryDirectory() as name:
        os.environ["ONNX_INGEST_CACHE_DIR"] = str((folder := Path(name)) / "cache")
        for results in (in_bucket(program, folder), in_folder(earlier, folder)):
            for line, meets in results:
                print(line + ("" if meets else " (MISSED)"), flush=True)
                is_met &= meets
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
