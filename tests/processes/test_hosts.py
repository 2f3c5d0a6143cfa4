"""The pipeline inside other people's programs."""

import subprocess
import sys

import pytest

import ingest
from tests.support.running import (
    add_model,
    custom_model,
    environment,
    has_ended,
    pids_in,
    run_program,
    wait_until,
    workers_of,
)

UNGUARDED = """
import asyncio, logging, sys
import ingest, workers

print("started")

async def main():
    async with ingest.Pipeline("registry") as pipeline:
        print((await pipeline.add("m.onnx")).status, (await pipeline.add("m.onnx", force=True)).status)

asyncio.run(main())
heavy = {"numpy", "onnx", "zarr", "ingest.ops", "structlog"}
print(workers.OWN, logging.root.handlers, heavy & set(sys.modules))
"""


def test_a_script_needs_no_guard_and_loads_nothing_heavy(tmp_path):
    add_model(tmp_path / "m.onnx")
    (tmp_path / "workers.py").write_text("OWN = 'own'\nprint('imported')")
    (tmp_path / "script.py").write_text(UNGUARDED)
    ran = run_program([sys.executable, "script.py"], tmp_path)
    assert (ran.stdout, ran.stderr) == ("imported\nstarted\npublished unchanged\nown [] set()\n", "")


OPERATORS = """
from __future__ import annotations
from typing import Literal
import ingest
from ingest.ops import Op, Param, Tensor

LIMIT = 10

def widened(x, times):
    return x.with_shape((x.shape[0], x.shape[1] * min(times, LIMIT)))

class Base(Op):
    domain = "test"
    times: int

    def infer(self, x: Tensor, axes: Param | None = None) -> Tensor:
        return widened(x, self.times)

@ingest.ops.register
class Widen(Base):
    mode: Literal["a", "b"] = "a"
    extra: tuple[int, ...] = ()

    def __post_init__(self):
        assert self.mode == "b"

    @property
    def more(self):
        return len(self.extra) + Widen.offset()

    @staticmethod
    def offset():
        return 1

    def infer(self, x: Tensor, axes: Param | None = None) -> Tensor:
        return widened(super().infer(x), self.more)
"""

ADD = """
import asyncio, ingest

async def main():
    async with ingest.Pipeline("registry", jobs=1) as pipeline:
        await pipeline.add("m.onnx")
    print(ingest.Registry("registry").open("m").manifest.outputs[0].type)

asyncio.run(main())
"""

HOMES = {
    "main": OPERATORS,
    "module": "import operators",
    "file": """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("elsewhere", "operators.py")
sys.modules["elsewhere"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["elsewhere"])
""",
}


@pytest.mark.parametrize("home", HOMES)
def test_registered_operators_reach_the_workers(tmp_path, home):
    custom_model(tmp_path / "m.onnx", "Widen", times=3, mode="b", extra=[7])
    (tmp_path / "operators.py").write_text(OPERATORS)
    ran = run_program([sys.executable, "-c", HOMES[home] + ADD], tmp_path)
    assert (ran.stdout, ran.stderr) == (f"float32[batch, {1024 * 3 * 2}]\n", "")


@pytest.mark.asyncio(loop_scope="module")
async def test_an_operator_can_be_defined_late_and_again(pipeline, tmp_path):
    path = custom_model(tmp_path / "late.onnx", "Late")

    def define(size):
        @ingest.ops.register
        class Late(ingest.ops.Op):
            domain = "test"

            def infer(self, x: ingest.ops.Tensor) -> ingest.ops.Tensor:
                return x.with_shape((size,))

    await pipeline.add(path)
    for size in (2, 3):
        define(size)
        await pipeline.add(path)
    first, *later = pipeline.registry.versions("late")
    assert first.opaque == ["test.Late"]
    assert [manifest.outputs[0].type for manifest in later] == ["float32[2]", "float32[3]"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker needs the GIL to end itself")
def test_workers_die_with_a_killed_parent(tmp_path):
    custom_model(tmp_path / "m.onnx", "Misbehave", how="hold_the_gil", mark=str(mark := tmp_path / "mark"))
    program = "import tests.support.misbehaving_plugin" + ADD.replace("jobs=1", "jobs=2")
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=environment()) as parent:
        try:
            wait_until(lambda: pids_in(mark))
            workers = workers_of(parent.pid)
        finally:
            parent.kill()
    assert len(workers) == 2
    wait_until(lambda: all(map(has_ended, workers)))
