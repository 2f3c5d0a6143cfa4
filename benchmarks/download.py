"""What is left to do when a download ends: `python -m benchmarks.download [MODEL...]`.

That time is the most that storing weights and running the phases behind the stream could gain.
"""

import sys
import tempfile
import time
from pathlib import Path

import anyio

import ingest
from tests.support import zoo
from tests.support.running import add_model
from tests.support.web import serving

RATE = 100e6
STEP = 1 << 20
COPIES = 4


def throttled(handler) -> None:
    """All downloads share one line of RATE bytes a second."""
    site = handler.server
    content = memoryview(site.files[handler.file])
    handler.answer(200, {"Content-Length": len(content)})
    for start in range(0, len(content), STEP):
        site.line_free = max(site.line_free, time.perf_counter() - 0.05) + STEP / RATE
        time.sleep(max(0, site.line_free - time.perf_counter()))
        handler.wfile.write(content[start : start + STEP])


async def measure(path: Path, copies: int) -> tuple[float, float]:
    """The seconds until the last byte has come, and from then until all is published, with warm workers."""
    arrivals = {}

    def on_event(event: ingest.events.Event) -> None:
        if isinstance(event, ingest.events.Bytes) and event.done == len(content):
            arrivals.setdefault(event.job, time.perf_counter())

    content = await anyio.Path(path).read_bytes()
    with tempfile.TemporaryDirectory() as folder, serving() as site:
        site.line_free, site.files["/warm.onnx"] = 0, add_model(Path(folder, "warm.onnx")).read_bytes()
        for copy in range(copies):
            site.files[f"/{copy}.onnx"], site.script[f"/{copy}.onnx"] = content, [throttled]
        async with ingest.Pipeline(Path(folder, "registry"), jobs=1) as pipeline:
            await pipeline.add(f"{site.url}/warm.onnx")
            start, urls = time.perf_counter(), [f"{site.url}/{copy}.onnx" for copy in range(copies)]
            async with pipeline.add_many(urls, on_event=on_event) as results:
                assert [result.error async for result in results] == [None] * copies
            return max(arrivals.values()) - start, time.perf_counter() - max(arrivals.values())


if __name__ == "__main__":
    print("| model | MB | downloading, s | afterwards, s |\n| --- | --- | --- | --- |")
    for model in [*map(Path, sys.argv[1:])] or [zoo.path("minilm"), zoo.path("kokoro")]:
        for count in (1, COPIES):
            during, after = anyio.run(measure, model, count)
            size = count * model.stat().st_size / 1e6
            print(f"| {count} of {model.stem} | {size:.0f} | {during:.1f} | {after:.1f} |", flush=True)
