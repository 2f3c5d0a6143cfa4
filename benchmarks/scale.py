"""What a large registry costs those who want little of it: `python -m benchmarks.scale [COUNT]`.

`list NAME` and `show` are whole processes, and should cost at most twice what they do on 1,000 models. A page
is one request to a running service. Its total takes a look at every model, so its cost may grow as their
number does. The models are copies of one version under many names.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import ingest
from benchmarks import synth
from ingest.registry.commit import Draft, commit
from tests.support.registries import add
from tests.support.running import CLI
from tests.support.serving import Served, serving

FEW, GROUP, ROUNDS, TARGET = 1000, 1000, 9, 2
PAGE = "a page of the service's list"


def filled(folder: Path, count: int) -> ingest.Registry:
    synth.chain(path := folder / "model.onnx", 45)
    add(registry := ingest.Registry(folder / str(count) / "registry"), path, "group0/model0")
    content = registry.repository.history("group0/model0").read(1)
    with registry.repository.lease() as lease:
        for start in range(1, count, GROUP):
            names = (f"group{n // 100}/model{n}" for n in range(start, min(start + GROUP, count)))
            drafts = [Draft(content=content.changed(name=name), lease=lease.id) for name in names]
            commit(registry.repository, drafts)
    return registry


def works(registry: ingest.Registry, service: Served) -> dict[str, Callable[[], object]]:
    def command(verb: str) -> Callable[[], object]:
        line = [*CLI, verb, "group5/model555", "--registry", registry.url]
        return partial(subprocess.run, line, check=True, capture_output=True)

    return {
        "`list NAME`": command("list"),
        "`show`": command("show"),
        PAGE: partial(service.get, "/v1/models", timeout=600),
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(count: int = 100_000) -> int:
    is_met = True
    with tempfile.TemporaryDirectory() as folder, ExitStack() as services:
        registries = [filled(Path(folder), size) for size in (count, FEW)]
        many, few = (
            works(registry, services.enter_context(serving(registry.path.parent))) for registry in registries
        )
        for title in many:
            rounds = [(seconds(many[title]), seconds(few[title])) for _ in range(ROUNDS)]
            large, small = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
            is_met &= large / small <= (TARGET * count / FEW if title == PAGE else TARGET)
            print(
                f"{title}: {large:.1f} ms on {count:,} models, {small:.1f} ms on {FEW:,}, "
                f"ratio {large / small:.2f} (the first time: {rounds[0][0] * 1000:.0f} ms)"
            )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
