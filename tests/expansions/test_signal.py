"""Fourier transforms and their windows."""

import numpy as np
import pytest

from ingest.codegen import CORE
from tests.support.expansions import assert_lowers, feeds_for, in_dtypes
from tests.support.formulas import build
from tests.support.judge import run
from tests.support.models import exported, parse

TRANSFORMS = [
    (1, "", np.fft.fft),
    (2, "inverse=1", np.fft.ifft),
    (1, "onesided=1", np.fft.rfft),
    (2, "inverse=1, onesided=1", np.fft.irfft),
]


def assert_transforms(export, function, shape, n=None, tolerance=2e-6, dtype=np.float32, **feed):
    """Along axis 1, against NumPy in float64: onnxruntime's own transform is less accurate."""
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    y = function(x @ np.array([1, 1j]) if shape[-1] == 2 else np.float64(x[..., 0]), n, 1)
    expected = np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y[..., None]
    (found,) = run(export, {"x": x, **feed})
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    assert np.abs(found - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0)


@pytest.mark.parametrize(("parts", "options", "function"), TRANSFORMS)
@pytest.mark.parametrize(("length", "n"), [(6, None), (6, 3), (3, 9), (6, 1), (40, 2000), (1031, 1031)])
def test_a_static_length(parts, options, function, length, n):
    original = build(f"float[2,{length},3,{parts}] x", f"DFT(x, {n}, 1, {options})")
    export = exported(parse(original), operators=CORE - {"Shape", "Loop"})
    assert_transforms(export, function, (2, length, 3, parts), n)
    assert export.ByteSize() < 1e6


@pytest.mark.parametrize(("parts", "options", "function"), TRANSFORMS)
@pytest.mark.slow
def test_a_length_and_an_axis_at_run_time(parts, options, function):
    original = build(f"float[a,b,c,{parts}] x, int32 size, int64 axis", f"DFT(x, size, axis, {options})")
    export = exported(parse(original), operators=CORE)
    for batch, length, n in [(2, 5, 8), (2, 5, 3), (1, 1, 1), (0, 4, 4)]:
        feed = {"size": np.array(n, np.int32), "axis": np.array(-3)}
        assert_transforms(export, function, (batch, length, 2, parts), n, **feed)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("float", np.float32, 2e-6), ("double", np.float64, 1e-14), ("float16", np.float16, 1e-3)],
)
@pytest.mark.slow
def test_a_long_transform_stays_accurate(name, dtype, tolerance):
    export = exported(parse(build(f"{name}[1,n,p] x", "DFT(x)")), operators=CORE)
    assert_transforms(export, np.fft.fft, (1, 50_021, 1), tolerance=tolerance, dtype=dtype)


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ("b,t,1", "x, 2, w"),
        ("b,t", "x, 1, None, 3, onesided=0"),
        ("b,9,2", "x, 3, w, 3, onesided=0"),
        ("b,t,1", "x, step, None, length"),
        ("b,9,1", "x, 1, None, 9"),
    ],
)
def test_short_time_transform(shape, arguments):
    inputs = f"T[{shape}] x, T[3] w, int64 step, int64 length"
    for original in in_dtypes(inputs, f"STFT({arguments})", dtypes=["float", "double"]):
        assert_lowers(original, feeds_for(original, step=2, length=2), to=CORE)


@pytest.mark.parametrize(
    ("shape", "operators"),
    [("b,t,1", {"Conv", "Transpose", "Reshape"}), ("2,9,1", {"Gather", "Mul", "MatMul", "Reshape"})],
)
def test_short_time_transform_in_a_short_list(shape, operators):
    assert_lowers(build(f"float[{shape}] x", "STFT(x, 2, [0.5, 1, 0.25, 2])"), to=operators)


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.slow
def test_an_empty_signal_at_each_opset(opset):
    formula = "DFT(x), DFT(x, 4, onesided=1), STFT(x, 2, HannWindow(3))"
    assert_lowers(build("float[b,t,1] x", formula), to=CORE, opset=opset)


@pytest.mark.parametrize("name", ["Hann", "Hamming", "Blackman"])
def test_a_window(name):
    calls = (
        f"{name}Window({n}, {options})"
        for n in ("n", 1, 6)
        for options in ("periodic=0", "output_datatype=11")
    )
    original = build("int32 n", ", ".join(calls))
    assert_lowers(original, [{"n": np.array(n, np.int32)} for n in (1, 2, 7, 5000)], to=CORE)


@pytest.mark.parametrize("given", [(8, 16, 8192, 0, 4096), (80, 400, 16000, 20, 7600), (1, 8, 100, 10, 40)])
def test_mel_weights(given):
    inputs = "int64 bands, int64 n, int64 rate, float low, float high"
    original = build(inputs, "MelWeightMatrix(bands, n, rate, low, high)")
    feed = dict(zip(["bands", "n", "rate", "low", "high"], given, strict=True))
    assert_lowers(original, feeds_for(original, **feed), to=CORE)
    constant = build("", "MelWeightMatrix({}, {}, {}, {}.0, {}.0)".format(*given))
    assert_lowers(constant, [{}], to={"Identity"})
