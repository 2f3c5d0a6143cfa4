"""Holds expansions against onnxruntime: in each dtype, at sizes of 0 and 1, in both sessions."""

import itertools
import re

import numpy as np
import onnx

from ingest.codegen import CORE
from tests.support.formulas import build
from tests.support.judge import REFUSALS, all_nodes, judge, session
from tests.support.models import exported, parse

FLOATS = ("float", "float16", "double")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
DTYPES = (*FLOATS, *INTEGERS, "bool")
EVERY = frozenset(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)


def drawn(dtype, shape, rng):
    """Floats with ties, halves and zeros among them, and small integers."""
    steps = rng.integers(0 if dtype.kind in "ub" else -6, 2 if dtype.kind == "b" else 7, shape)
    noise = rng.standard_normal(shape) * rng.integers(0, 2, shape)
    return np.asarray(steps / 2 + noise if dtype.kind == "f" else steps).astype(dtype)


def feeds_for(original, never_empty=(), **given):
    """Inputs that onnxruntime accepts: with distinct sizes, and with each symbolic dim at 1 and at 0.

    A keyword gives an input: an array, or a function of the dims' sizes and a random generator. The dims
    in `never_empty` are those at whose 0 onnxruntime ends the process.
    """
    ports = {port.name: port.type.tensor_type for port in original.graph.input}
    names = [*dict.fromkeys(d.dim_param for port in ports.values() for d in port.shape.dim if d.dim_param)]
    usual = dict(zip(names, itertools.count(3)))
    settings = [
        usual,
        *(usual | {name: size} for size in (1, 0) for name in names if size or name not in never_empty),
    ]
    runner, rng, feeds = session(original), np.random.default_rng(0), []
    for sizes in [*settings, dict.fromkeys(names, 1)] if names[1:] else settings:
        feed = {}
        for name, port in ports.items():
            dtype = onnx.helper.tensor_dtype_to_np_dtype(port.elem_type)
            if name in given:
                feed[name] = np.asarray(
                    given[name](sizes, rng) if callable(given[name]) else given[name], dtype
                )
            else:
                feed[name] = drawn(dtype, [sizes.get(d.dim_param, d.dim_value) for d in port.shape.dim], rng)
        try:
            runner.run(None, feed)
        except REFUSALS:
            continue
        feeds.append(feed)
    return feeds


def assert_lowers(original, feeds=None, *, to=None, tolerance=1e-4, **dialect):
    """The export with only the operators `to`, which must have no other and give the original's results."""
    export = exported(parse(original, simplify=False), operators=to, **dialect)
    used = {".".join(filter(None, (node.domain, node.op_type))) for node in all_nodes(export.graph)}
    assert used <= set(to or EVERY)
    assert judge(original, export, feeds or feeds_for(original), tolerance).faults == []
    return export


def assert_written_out(original, feeds=None, **options):
    """It holds in the core, and in all of ONNX's operators, without the model's last one in both."""
    feeds, own = feeds or feeds_for(original), {original.graph.node[-1].op_type}
    for operators in (EVERY,) if own <= CORE else (CORE, EVERY):
        assert_lowers(original, feeds, to=operators - own, **options)


def in_dtypes(inputs, formula, opset=21, dtypes=DTYPES):
    """`formulas.build` with each dtype in the place of `T`, for all those that onnxruntime loads."""
    found = []
    for dtype in dtypes:
        original = build(re.sub(r"\bT\b", dtype, inputs), formula, opset)
        try:
            session(original)
        except REFUSALS:
            continue
        found.append(original)
    assert found, "onnxruntime loads it in no dtype"
    return found
