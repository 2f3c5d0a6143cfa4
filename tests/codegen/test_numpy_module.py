"""A NumPy module as its user meets it: the folder, the call, and what is refused."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingest
from ingest import ops
from ingest.codegen.numpy_module import module_files
from tests.support.commands import invoke_cli
from tests.support.judge import agree, run
from tests.support.models import model, parse
from tests.support.numpy_modules import load, module_of, peak_of
from tests.support.registries import add, layers, original, refused, save, square
from tests.support.tracing import floats
from tests.support.variants import derive

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def registry(tmp_path):
    return ingest.Registry(tmp_path / "registry")


def test_names_stay_text_and_a_moved_folder_needs_only_numpy(registry, tmp_path):
    odd = ["np", "run", "WEIGHTS", "len", "constant", "a", "a b", "a-b", "1", "lambda", "{0}"]
    odd += ["'''\"\"\"\nraise SystemExit(3) #\\", "é\r\u2028"]
    weights = {name: floats(300, seed=seed) for seed, name in enumerate(odd[:-1])}
    inputs = {odd[-1]: ("float32", [odd[-2], 300])}
    add(registry, ingest.trace(lambda **given: {odd[-2] + "!": sum(given.values())}, inputs, weights))
    registry.open("m").export(tmp_path / "out", layout="numpy")
    (tmp_path / "out").rename(tmp_path / "it's")
    program = f"""if True:
        import sys, numpy
        before = {{name.partition(".")[0] for name in sys.modules}} | sys.stdlib_module_names
        sys.path.insert(0, "it's")
        import model
        numpy.save("y", *model.run(**{{{odd[-1]!a}: numpy.ones((2, 300), "float32")}}))
        print(*{{name.partition(".")[0] for name in sys.modules}} - before)"""
    done = subprocess.run([sys.executable, "-Werror", "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.stdout.split(), done.stderr) == ([b"model"], b"")
    assert agree(sum(weights.values(), np.ones((2, 300), np.float32)), np.load(tmp_path / "y.npy"))


async def test_the_command_writes_one_part_whatever_opset_is_set(registry, tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        save(layers(seed), tmp_path / f"bundle/{name}.onnx")
    async with ingest.Pipeline(registry, jobs=1) as pipeline:
        await pipeline.add(tmp_path / "bundle", "m", bundle=True)
    monkeypatch.setenv("ONNX_INGEST_EXPORT_OPSET", "13")
    command = ["export", "m", tmp_path / "out", "--registry", tmp_path / "registry", "--layout", "numpy"]
    assert "choose one of" in invoke_cli(*command).output
    (tmp_path / "names").write_text("MatMul")
    for flags in ("--original", "--single-file", "--standard", "--opset=21", f"--operators={tmp_path}/names"):
        result = invoke_cli(*command, "--part", "b.onnx", flags)
        assert result.exit_code and "is no ONNX file" in result.output
    assert not (tmp_path / "out").exists()
    assert invoke_cli(*command, "--part", "b.onnx").exit_code == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["model.py", "weights.bin"]
    assert agree(square(1), *load(tmp_path / "out").run(np.eye(32, dtype=np.float32)))


def test_a_shared_weight_is_written_once_and_a_cut_file_is_noticed(registry, tmp_path):
    add(registry, layers(0, 1, 0))
    registry.open("m").export(tmp_path / "out", layout="numpy")
    assert (tmp_path / "out/weights.bin").stat().st_size == 2 * square(0).nbytes
    weight = load(tmp_path / "out").w0
    assert not weight.flags.owndata and not weight.flags.writeable
    os.truncate(tmp_path / "out/weights.bin", 5000)
    with pytest.raises(ValueError, match="has 5000 bytes"):
        load(tmp_path / "out")


def test_a_folder_of_links_into_a_cache_works(registry, tmp_path):
    add(registry, layers(0))
    registry.open("m").export(tmp_path / "out", layout="numpy")
    for number, path in enumerate([*(tmp_path / "out").iterdir()]):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert agree(square(0), *load(tmp_path / "out").run(np.eye(32, dtype=np.float32)))


def test_neither_the_export_nor_a_run_holds_what_it_is_done_with(registry, tmp_path):
    add(registry, layers(*range(24), side=512))
    registry.open("m").export(tmp_path / "warm", layout="numpy")
    x = square(0, 512)
    assert peak_of(lambda: registry.open("m").export(tmp_path / "out", layout="numpy")) < 12 * x.nbytes
    module = load(tmp_path / "out")
    assert peak_of(lambda: module.run(x)) < 2.5 * x.nbytes


@pytest.mark.parametrize("weights", ["int4", "int8", "float16"])
def test_lighter_weights_stay_as_small_on_disk(registry, tmp_path, weights):
    text = "g (int64[N] ids) => (float[N, 129] y) { x = Gather(table, ids) y = MatMul(x, w) }"
    add(registry, model(text, table=floats(301, 256), w=floats(256, 129)))
    derive(registry, weights=weights, check=False)
    registry.open("v").export(tmp_path / "out", layout="numpy")
    variant, ids = original(registry, "v"), np.array([0, 300, -7])
    assert agree(run(onnx.load_from_string(variant), {"ids": ids}), [*load(tmp_path / "out").run(ids)], 1e-5)
    assert (tmp_path / "out/weights.bin").stat().st_size < len(variant) + 4 * 4096 < 4 * 256 * 430


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("g (float[2] x) => (float[2] y) { h = Cast<to=16>(x) y = Cast<to=1>(h) }", "dtype bfloat16.*'h'"),
        ("g (float8e5m2[2] x) => (float[2] y) { y = Cast<to=1>(x) }", "dtype float8_e5m2.*'x'"),
        ("g (int4[2] x) => (float[2] y) { y = Cast<to=1>(x) }", "dtype int4.*'x'"),
        ("g (float[2] x) => (float[2] y) { y = my.Add(x, x) }", r"my.Add \(1\)"),
        ("g (float[2] x) => (float[2] y) { y = Linear(x, x) }", "does not define.*Linear"),
    ],
)
def test_what_numpy_cannot_compute_is_refused(registry, tmp_path, text, problem):
    add(registry, model(text, domains={"my": 1}))
    with refused("unsupported", problem):
        registry.open("m").export(tmp_path / "out", layout="numpy")
    assert os.listdir(tmp_path) == ["registry"]


@pytest.fixture(scope="module")
def affine():
    text = """g (float[N, 2] x, float[2] "b:0", uint8 k) => (float[N, 2] y, uint8 twice)
        { y = Add(x, "b:0") twice = Add(k, k) }"""
    return module_of(parse(model(text, **{"b:0": np.float32([1, 2])}))).run


def test_inputs_go_by_position_or_by_name_and_may_have_a_default(affine):
    x = floats(3, 2)
    assert agree([x + np.float32([1, 2]), np.array(144, np.uint8)], [*affine(x, k=np.uint8(200))])
    assert agree([x + 5, np.array(2, np.uint8)], [*affine(x, [5, 5.0], 1)])
    assert agree(x + x[0], affine(k=0, x=x, **{"b:0": x[0]})[0])


@pytest.mark.parametrize(
    ("inputs", "named", "error", "problem"),
    [
        ([np.ones((1, 2))], {"k": 1}, TypeError, "'x' must be float32, not float64"),
        ([floats(1, 2)], {"k": 1.5}, TypeError, "'k' must be uint8"),
        ([floats(1, 2)], {"k": np.int64(1)}, TypeError, "'k' must be uint8"),
        ([floats(1, 2)], {"k": 256}, OverflowError, "256"),
        ([floats(1, 1)], {"k": 1}, ValueError, r"shape \('N', 2\), not \(1, 1\)"),
        ([floats(2)], {"k": 1}, ValueError, "shape"),
        ([floats(1, 2)], {}, TypeError, r"missing: \['k'\]"),
        ([floats(1, 2)], {"k": 1, "z": 1}, TypeError, r"no such inputs: \['z'\]"),
        ([floats(1, 2)], {"k": 1, "x": 1}, TypeError, r"twice: \['x'\]"),
        ([1, 2, 3, 4], {}, TypeError, "has 3 inputs"),
    ],
)
def test_a_wrong_call_is_refused(affine, inputs, named, error, problem):
    with pytest.raises(error, match=problem):
        affine(*inputs, **named)


def test_strings_arrive_whole_and_nothing_else_passes_for_one():
    echo = module_of(parse(model("g (string[N] x) => (y) { y = Identity(x) }"))).run
    assert echo(["a\0"])[0].tolist() == ["a\0"] and echo(np.array(["é"]))[0].dtype == object
    for wrong in ([1, "a"], np.array([b"a"], object), floats(2)):
        with pytest.raises(TypeError, match="only strings"):
            echo(wrong)


def test_dims_of_one_name_must_be_equal():
    add_up = module_of(parse(model("g (float[N] a, float[N] b, float[?] c) => (y) { y = Sum(a, b, c) }"))).run
    assert add_up([1, 2], [3, 4], [5])[0].tolist() == [9, 11]
    with pytest.raises(ValueError, match="'N' is 1 in the input 'b', and 2 before"):
        add_up([1, 2], [3], [5])


def test_each_output_is_an_array_of_its_own():
    text = """g (float[N] x) => (same, weight, few, a, b, flat, total, wide) {
        same = Identity(x) weight = Identity(w) few = Identity(v) a = Neg(x) b = Identity(a)
        flat = Unsqueeze(a, zero) total = ReduceSum<keepdims=0>(x) wide = Expand(total, two) }"""
    proto = model(text, w=floats(500), v=floats(2), zero=[0], two=[2])
    module, x = module_of(parse(proto)), floats(3)
    for _ in range(2):
        outputs = module.run(x)
        assert type(outputs) is tuple and {*map(type, outputs)} == {np.ndarray}
        for expected, found in zip(run(proto, {"x": floats(3)}), outputs, strict=True):
            assert agree(expected, found)
            found[...] = 7
    assert x.flags.writeable and agree(floats(3), x)


@pytest.mark.parametrize(
    "constant",
    [
        np.float32([0.1, -0.0, np.inf, -np.inf, np.nan, 7.038531e-26, 1e-45]),
        np.uint32(0xFFC00123).view(np.float32),
        np.float16(0.1),
        np.float64([[1 / 3]]),
        np.uint64(2**64 - 1),
        np.int64([-(2**63)]),
        np.complex64([1 - 2j]),
        np.zeros((2, 0, 3), np.int8),
        np.array([[True], [False]]),
        np.array("'\"\\\n\0é", object),
        np.array([["a", ""]] * 300, object),
    ],
    ids=lambda constant: f"{constant.dtype}{constant.shape}",
)
def test_a_constant_keeps_its_bits(constant):
    (found,) = module_of(parse(model("g () => (y) { y = Identity(c) }", c=constant))).run()
    assert (found.dtype, found.shape) == (constant.dtype, constant.shape)
    assert (
        found.tolist() == constant.tolist()
        if found.dtype == object
        else found.tobytes() == constant.tobytes()
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2])
def test_narrow_integers_are_unpacked_and_wrap(dtype):
    table, to = np.arange(-10, 11).astype(dtype), int(ingest.ir.DType.of(dtype))
    text = f"""g (int32[N] x) => (float[N] wrapped, float[21] scaled) {{
        narrow = Cast<to={to}>(x) wrapped = Cast<to=1>(narrow)
        scale = ReduceMax<keepdims=0>(wrapped) scaled = DequantizeLinear(table, scale) }}"""
    x = np.arange(-300, 300, dtype=np.int32)
    wrapped = x.astype(dtype).astype(np.float32)
    found = module_of(parse(model(text, 25, table=table))).run(x)
    assert agree([wrapped, table.astype(np.float32) * wrapped.max()], [*found], 0)


def test_deep_nesting_compiles():
    def nested(depth, x, n):
        def step(i, going, x):
            return going, nested(depth - 1, x + 1, n)

        return ops.Loop(body=step)(n, None, x) if depth else x

    graph = ingest.trace(lambda x, n: nested(24, x, n), {"x": ("float32", [2]), "n": ("int64", [])})
    assert agree(floats(2) + 24, *module_of(graph).run(floats(2), 1))


@pytest.mark.slow
def test_a_huge_graph_compiles():
    steps = " ".join(f"x{i + 1} = Add(x{i}, one)" for i in range(70_000))
    some = ", ".join(f"x{i}" for i in range(999))
    text = f"g (float[N] x0) => (y) {{ {steps} y = Concat<axis=0>({some}, x70000) }}"
    (y,) = module_of(parse(model(text, one=np.float32(1)), simplify=False)).run([0])
    assert y.tolist() == [*range(999), 70_000]


def test_a_module_is_the_same_each_time_and_has_only_the_kernels_that_it_calls():
    graph = parse(layers(0))
    first, second = (b"".join(module_files(graph)["model.py"].chunks()) for _ in range(2))
    assert first == second and b"def matmul(" in first and b"def conv(" not in first
