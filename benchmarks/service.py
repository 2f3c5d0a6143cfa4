"""The service under load: `python -m benchmarks.service [MIB] [NODES]`.

50 concurrent uploads should all be published. `/healthz` should answer in under 50 ms at the 99th percentile
while a model of 1 GiB and one of 100,000 nodes are ingested, and again while both are downloaded.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

import psutil

from benchmarks import synth

UPLOADS = 50
TARGET_SECONDS = 0.05
PROBE_SECONDS = 0.01


@contextmanager
def serving(registry: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "workers", "serve", "--registry", registry, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield (
                json.loads(server.stdout.readline())["url"].removeprefix("http://"),
                psutil.Process(server.pid),
            )
        finally:
            server.terminate()


def request(address: str, method: str, path: str, body: object = None) -> HTTPResponse:
    connection = HTTPConnection(address, blocksize=1 << 20)
    connection.request(method, path, body, {"Connection": "close"})
    if (response := connection.getresponse()).status >= 300:
        raise RuntimeError(f"{method} {path}: {response.read()}")
    return response


def publish(address: str, model: Path) -> None:
    with model.open("rb") as body:
        job = json.load(request(address, "PUT", f"/v1/models/{model.stem}", body))
    last = request(address, "GET", f"/v1/jobs/{job['id']}/events").read().rpartition(b"data:")[2]
    if json.loads(last.splitlines()[0])["status"] != "published":
        raise RuntimeError(f"{model.name} was not published: {last}")


def download(address: str, resource: str) -> None:
    response = request(address, "GET", f"/v1/models/{resource}")
    while response.read(1 << 20):
        pass
    if response.length:
        raise RuntimeError(f"{resource} ended short")


def probe(address: str, server: psutil.Process, label: str, loads: list[Callable[[], None]]) -> float:
    """The 99th percentile of `/healthz` under `loads`, which run in other processes than the clock."""
    latencies, resident, begun = [], 0, time.perf_counter()
    with ProcessPoolExecutor(len(loads)) as clients:
        running = [clients.submit(load) for load in loads]
        while len(latencies) < 2 or not all(load.done() for load in running):
            start = time.perf_counter()
            request(address, "GET", "/healthz").read()
            latencies.append(time.perf_counter() - start)
            resident = max(resident, server.memory_info().rss)
            time.sleep(PROBE_SECONDS)
        for load in running:
            load.result()
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    print(
        f"{label} in {time.perf_counter() - begun:.1f} s: /healthz {len(latencies)} times, "
        f"median {percentiles[49] * 1e3:.1f} ms, p99 {percentiles[98] * 1e3:.1f} ms, "
        f"slowest {max(latencies) * 1e3:.0f} ms; server process at most {resident >> 20} MiB"
    )
    return percentiles[98]


def main(mib: int = 1024, nodes: int = 100_000) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        synth.many(folder / "many", UPLOADS)
        with ProcessPoolExecutor(1) as maker:  # which gives its memory back
            maker.submit(synth.inline, heavy := folder / "heavy.onnx", mib).result()
            maker.submit(synth.chain, long := folder / "long.onnx", nodes).result()
        with serving(folder / "registry") as (address, server):
            start = time.perf_counter()
            with ThreadPoolExecutor(UPLOADS) as clients:
                count = len(list(clients.map(partial(publish, address), folder.glob("many/*/*.onnx"))))
            print(f"{count} concurrent uploads all published in {time.perf_counter() - start:.1f} s")
            uploads = [partial(publish, address, model) for model in (heavy, long)]
            resources = [
                "heavy/-/onnx",
                "heavy/-/original",
                "long/-/onnx",
                "long/-/original",
                "long/-/tensors",
            ]
            downloads = [partial(download, address, resource) for resource in resources]
            worst = max(
                probe(address, server, f"{mib} MiB and {nodes:,} nodes ingested", uploads),
                probe(address, server, "both downloaded, as export and original", downloads),
            )
    return 0 if worst < TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
