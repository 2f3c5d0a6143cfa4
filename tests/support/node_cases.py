"""ONNX's own node cases, with their output shapes hidden, in several forms."""

import warnings
from collections import defaultdict
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.support.judge import REFUSALS, agree, run

FORMS = {
    "static": "the inputs after the first are constants",
    "symbolic": "the same, and the first input's dims are symbols",
    "constant": "all inputs are constants",
    "dynamic": "no input is a constant, and all dims are symbols",
    "unranked": "no input is a constant or has a rank",
}
CONTESTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
"""onnxruntime gives another result than this case expects, and an export must give onnxruntime's."""


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


@cache
def groups():
    """The cases by operator. Those that expand a function into its body go with that function."""
    by_operator = defaultdict(list)
    for name, case in cases().items():
        plain = cases().get(name.partition("_expanded")[0], case)
        by_operator[plain.model.graph.node[-1].op_type].append(name)
    return dict(sorted(by_operator.items()))


def is_random(name):
    return any(word in name for word in ("bernoulli", "training_dropout", "test_random"))


def gives(case, results, tolerance=1e-3):
    return agree(_comparable(list(case.data_sets[0][1])), _comparable(list(results)), tolerance)


def _comparable(result):
    """NumPy knows no NaN or tolerance for the narrow types, so each becomes its name and its floats."""
    if isinstance(result, list):
        return [*map(_comparable, result)]
    result = array(result)
    is_narrow = isinstance(result, np.ndarray) and result.dtype.type.__module__ == "ml_dtypes"
    return [result.dtype.name, result.astype(np.float32)] if is_narrow else result


def array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _hide_shape(kind):
    if kind.HasField("tensor_type"):
        kind.tensor_type.ClearField("shape")
    elif (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        _hide_shape(getattr(kind, field).elem_type)


def in_form(case, form):
    """The case's model in this form, and the feed for the inputs that are left. "given" is its own."""
    if form == "given":
        pairs = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
        return case.model, {info.name: array(given) for info, given in pairs}
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, feed, kept = model.graph, {}, []
    model.ir_version = max(model.ir_version, 4)
    del graph.value_info[:]
    for output in graph.output:
        _hide_shape(output.type)
    for index, (info, given) in enumerate(zip(case.model.graph.input, case.data_sets[0][0], strict=True)):
        value, is_tensor = array(given), info.type.HasField("tensor_type")
        if is_tensor and (form == "constant" or (index and form in ("static", "symbolic"))):
            graph.initializer.append(numpy_helper.from_array(value, info.name))
            continue
        if is_tensor and form != "static":
            shape = None if form == "unranked" else [f"d{index}_{axis}" for axis in range(value.ndim)]
            info = helper.make_tensor_value_info(info.name, info.type.tensor_type.elem_type, shape)
        kept.append(info)
        feed[info.name] = value
    del graph.input[:]
    graph.input.extend(kept)
    return model, feed


def by_reference(model, feed):
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


@cache
def original_runs(oracle, name, form):
    try:
        return gives(cases()[name], oracle(*in_form(cases()[name], form)))
    except (*REFUSALS, ImportError):  # the reference needs Pillow for images
        return False


def verdict(name, form, export, tolerance=1e-3):
    """Checks an export of a case, and gives "ran", "contested", or "valid" where no oracle runs the case."""
    case, feed = cases()[name], in_form(cases()[name], form)[1]
    if is_random(name):
        return "valid"
    if name == CONTESTED:
        assert agree(run(*in_form(case, form)), run(export, feed))
        return "contested"
    with suppress(*REFUSALS):
        if gives(case, run(export, feed), tolerance):
            return "ran"
    for oracle in (run, by_reference) if form == "given" else (run,):
        if original_runs(oracle, name, form):
            assert gives(case, oracle(export, feed), tolerance), f"{oracle.__name__} gives other outputs"
            return "ran"
    return "valid"
