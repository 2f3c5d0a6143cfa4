"""Small models for tests of the pipeline and the programs, and ways to look at their processes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import anyio
import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parents[2]
PATIENCE = 120
"""Seconds after which a wait has failed. Nothing waits this long when all is well."""
CLI = [sys.executable, "-m", "workers"]


def _port(name, kind=TensorProto.FLOAT, shape=("batch", 1024)):
    return helper.make_tensor_value_info(name, kind, shape)


def _save(graph, path, **settings):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("test", 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, "protobuf", **settings)
    return path


def bias(seed=0, rows=1):
    return np.random.default_rng(seed).random((rows, 1, 1024), np.float32)


def add_model(path, seed=0, *, rows=1, external=False, input_name="x"):
    """`y = x + bias(seed, rows)`."""
    weight = numpy_helper.from_array(bias(seed, rows), "bias")
    node = helper.make_node("Add", [input_name, "bias"], ["y"])
    graph = helper.make_graph([node], "add", [_port(input_name)], [_port("y", shape=None)], [weight])
    return _save(graph, path, save_as_external_data=external, location=f"{path.name}.data")


def custom_model(path, op_type, **attributes):
    """One node of the domain `test`."""
    node = helper.make_node(op_type, ["x"], ["y"], domain="test", **attributes)
    return _save(helper.make_graph([node], "custom", [_port("x")], [_port("y", shape=None)]), path)


def branching_model(path, nodes, **attributes):
    """An If whose branches have this many nodes, and then a `Misbehave` with these attributes."""

    def branch(lead):
        names = ["x", *(f"{lead}{index}" for index in range(nodes))]
        chain = [helper.make_node("Sin", [names[index]], [names[index + 1]]) for index in range(nodes)]
        chain.append(helper.make_node("Misbehave", names[-1:], [lead], domain="test", **attributes))
        return helper.make_graph(chain, lead, [], [_port(lead)])

    node = helper.make_node("If", ["c"], ["y"], then_branch=branch("t"), else_branch=branch("e"))
    inputs = [_port("x"), _port("c", TensorProto.BOOL, ())]
    return _save(helper.make_graph([node], "branches", inputs, [_port("y")]), path)


def workers_of(pid=None):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        try:
            command = child.cmdline()  # a forked worker has that of its parent
            if "ingest.processes.worker" in " ".join(command) or command == psutil.Process(pid).cmdline():
                found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def debris(registry):
    return sorted((registry / "staging").glob("*"))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not (value := condition()):
            await anyio.sleep(0.02)
    return value


def pids_in(mark):
    """The processes that have reached a `Misbehave` with this mark."""
    return [int(pid) for pid in mark.read_text().split()] if mark.exists() else []


def environment(**extra):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("ONNX_INGEST_")}
    return {**inherited, "PYTHONPATH": str(ROOT), **extra}


def run_program(command, folder, **variables):
    arguments = [str(part) for part in command]
    settings = {"capture_output": True, "text": True, "timeout": PATIENCE}
    return subprocess.run(arguments, cwd=folder, env=environment(**variables), check=False, **settings)


def run_cli(folder, *arguments, **variables):
    return run_program([*CLI, *arguments], folder, **variables)


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]
