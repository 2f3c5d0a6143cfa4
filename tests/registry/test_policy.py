import numpy as np
import onnx
import pytest

import ingest
from ingest import Policy
from ingest.registry.format.labels import NewLabels
from tests.support.injection import injected
from tests.support.models import model, parse
from tests.support.registries import add, layers, refused, save, square, tree
from tests.support.running import run_cli

KEEP = Policy(keep_signature=True)
BRANCHING = """g (float[2] x, bool c) => (float[2] y) {
    y = If(c) <then_branch = t () => (float[2] a) { a = local.F(x) },
        else_branch = e () => (float[2] b) { b = Neg(x) }>
    dead = com.example.Odd(x)
}
<domain: "local", opset_import: ["": 21]>
F (p) => (q) { r = Identity(p) q = Sin(r) }"""


def branching():
    return model(BRANCHING, domains={"local": 1, "com.example": 1, "unused": 1})


def signed(inputs, outputs, body="y = Relu(x)", **weights):
    return model(f"g ({inputs}) => ({outputs}) {{ {body} }}", **weights)


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Policy(max_opset=21), None),
        (Policy(max_opset=20), "opset is 21, which is over 20"),
        (Policy(domains=("com.example",)), None),
        (Policy(domains=("ai.onnx",)), r"operators of com.example \(policy.domains"),
        (Policy(denied_operators=("Cos", "F", "other.Odd")), None),
        (Policy(denied_operators=("identity", "ai.onnx.Sin")), "uses Identity, Sin "),
        (Policy(denied_operators=("Odd",)), "uses com.example.Odd "),
        (Policy(denied_operators=("com.example::Odd",)), "uses com.example.Odd "),
        (Policy(max_bytes=branching().ByteSize()), None),
        (Policy(max_bytes=branching().ByteSize() - 1), "policy.max_bytes"),
    ],
)
def test_the_source_is_judged_alike_when_added_and_when_copied(registry, tmp_path, policy, reason):
    add(registry, branching(), "free")
    for publish in (
        lambda: add(registry, branching(), policy=policy),
        lambda: registry.copy("free", tmp_path / "other", policy=policy),
    ):
        if reason is None:
            assert publish().status == "published"
        else:
            with refused("policy", reason):
                publish()


def test_every_reason_is_given_and_nothing_is_left(registry):
    add(registry, layers(1))
    before = tree(registry.path)
    body = "t = MatMul(x0, w) x1 = my.Op(t, extra)"
    text = f"g (float[N, 600] x0, float extra) => (float[N, 600] x1) {{ {body} }}"
    bad = model(text, domains={"my": 1}, w=square(2, 600))
    everything = Policy(
        max_opset=13,
        domains=(),
        denied_operators=("MatMul",),
        allow_opaque=False,
        max_bytes=9,
        keep_signature=True,
    )
    keys = ["max_opset", "domains", "denied_operators", "allow_opaque", "max_bytes", "keep_signature"]
    with refused("policy", ".*".join(keys) + ".*'extra' was added"):
        add(registry, bad, policy=everything)
    with refused("policy", "no typed form of my.Op"):
        add(registry, bad, policy=Policy(allow_opaque=False))
    assert tree(registry.path) == before


def test_data_files_count_and_a_graph_is_judged_like_a_file(registry, tmp_path):
    path = save(layers(1), tmp_path / "m.onnx", "weights")
    with refused("policy", "max_bytes"):
        add(registry, path, policy=Policy(max_bytes=path.stat().st_size + 100))
    with refused("policy", "uses Relu"):
        add(registry, parse(signed("float[2] x", "float[2] y")), policy=Policy(denied_operators=("Relu",)))
    assert add(registry, parse(layers(1)), policy=Policy(check=True)).status == "published"


PLAIN = signed("float[N, 3] x", "float[N, 3] y")
PAIR = "y = Relu(x) w = Relu(z)"
POOL = "y = MaxPool<kernel_shape = [2], strides = [{}]>(x)"
ONE = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (PLAIN, signed("float[batch, width] x", "float[batch, width] y"), None),
        (PLAIN, signed("float[N, 3] x", "float[N, 3] more, float[N, 3] y", "y = Abs(x) more = Neg(x)"), None),
        (PLAIN, signed("float[N, 3] x, float[3] b", "float[N, 3] y", "y = Add(x, b)", b=ONE), None),
        (PLAIN, signed("float[N, 3] x, float[3] b", "float[N, 3] y", "y = Add(x, b)"), "'b' was added"),
        (
            PLAIN,
            signed("float[1, 3] x", "float[1, 3] y"),
            r"'x' went from float32\[N, 3\] to float32\[1, 3\]",
        ),
        (PLAIN, signed("float[N, 4] x", "float[N, 4] y"), "input 'x' went"),
        (PLAIN, signed("float[N, 3, 1] x", "float[N, 3, 1] y"), "input 'x' went"),
        (PLAIN, signed("double[N, 3] x", "double[N, 3] y"), "input 'x' went"),
        (PLAIN, signed("float[N, 3] x", "float[N, 3] z", "z = Relu(x)"), "output 'y' is gone"),
        (PLAIN, signed("float[N, 3] x", "int64[N, 3] y", "y = Cast<to = 7>(x)"), "output 'y' went"),
        (PLAIN, signed("float[N, 3] x", "float[N, 6] y", "y = Concat<axis = 1>(x, x)"), "output 'y' went"),
        (PLAIN, signed("float[N, 3] x", "float[1, 3] y", "y = ReduceSum(x, a)", a=[0]), "output 'y' went"),
        (signed("float[N, 3] x, float z", "float[N, 3] y"), PLAIN, "input 'z' is gone"),
        (
            signed("float[N, 3] x, float[3] b", "float[N, 3] y", "y = Add(x, b)", b=ONE),
            signed("float[N, 3] x, float[3] b", "float[N, 3] y", "y = Add(x, b)"),
            "lost its default",
        ),
        (
            signed("float[a] x, float[b] z", "float[a] y, float[b] w", PAIR),
            signed("float[n] x, float[n] z", "float[n] y, float[n] w", PAIR),
            "input 'z' went",
        ),
        (
            signed("float[?] x, float[?] z", "float[?] y, float[?] w", PAIR),
            signed("float[n] x, float[n] z", "float[n] y, float[n] w", PAIR),
            None,
        ),
        (
            signed("float[1, 1, 8] x", "float[1, 1, 4] y", POOL.format(2)),
            signed("float[1, 1, n] x", "float[1, 1, ?] y", POOL.format(2)),
            None,
        ),
        (
            signed("float[1, 1, 8] x", "float[1, 1, 4] y", POOL.format(2)),
            signed("float[1, 1, n] x", "float[1, 1, ?] y", POOL.format(4)),
            "output 'y' went",
        ),
        (
            signed("float[N] x", "int64[1, ?] y", "y = NonZero(x)"),
            signed("float[M] x", "int64[1, ?] y", "a = Abs(x) y = NonZero(a)"),
            None,
        ),
        (
            signed("seq(float[3]) x", "int64 y", "y = SequenceLength(x)"),
            signed("seq(int64[3]) x", "int64 y", "y = SequenceLength(x)"),
            "input 'x' went",
        ),
    ],
)
def test_a_version_must_serve_the_callers_of_the_one_before(registry, old, new, reason):
    add(registry, old, policy=KEEP)
    if reason is None:
        assert add(registry, new, policy=KEEP).manifest.version == 2
    else:
        with refused("policy", reason):
            add(registry, new, policy=KEEP)


def test_the_loser_of_a_race_is_held_against_the_winner(registry):
    racing = injected(registry).before("put_all_if_absent", lambda: add(registry, layers(1)))
    with refused("policy", "'x0' is gone since m@1"):
        add(racing, PLAIN, policy=KEEP)


def test_copy_and_rebuild_keep_the_signature(registry, tmp_path):
    add(registry, PLAIN)
    registry.copy("m", tmp_path / "other", policy=KEEP)
    with refused("policy", "input 'x' went"):
        registry.rebuild("m", ingest.Options(dims={"N": 1}), policy=KEEP)
    add(registry, layers(1))
    with refused("policy", "'x' is gone"):
        registry.copy("m", tmp_path / "other", policy=KEEP)


PROD = NewLabels(("prod",))


@pytest.fixture
def experimenting(registry):
    """`prod` is at version 1, and the latest has another signature."""
    add(registry, layers(1), labels=PROD)
    add(registry, PLAIN)
    return registry


def test_a_version_with_an_alias_is_held_against_the_one_that_has_it(experimenting):
    add(experimenting, PLAIN, "breaking")
    add(experimenting, layers(3), "fix")
    for move in (
        lambda: add(experimenting, PLAIN, policy=KEEP, labels=PROD),
        lambda: add(experimenting, PLAIN, policy=KEEP, labels=NewLabels(("new", "prod"))),
        lambda: experimenting.alias("m", "prod", policy=KEEP),
        lambda: experimenting.copy("breaking", experimenting, name="m", aliases="prod", policy=KEEP),
    ):
        with refused("policy", "'x0' is gone since m@1"):
            move()
    with refused("policy", "'x' is gone since m@2"):
        add(experimenting, layers(2), policy=KEEP, labels=NewLabels(("new",)))
    experimenting.alias("m@2", "experiment", policy=KEEP)
    add(experimenting, layers(2), policy=KEEP, labels=PROD)
    add(experimenting, PLAIN)
    experimenting.copy("fix", experimenting, name="m", aliases="prod", policy=KEEP)
    assert experimenting.aliases("m") == {"experiment": 2, "prod": 5}


@pytest.mark.parametrize("way", ["add", "alias"])
def test_an_alias_that_moves_meanwhile_is_held_against_its_new_version(experimenting, way):
    add(experimenting, layers(2))
    racing = injected(experimenting).before("put_if_unchanged", lambda: experimenting.alias("m@2", "prod"))
    with refused("policy", "'x' is gone since m@2"):
        add(racing, layers(3), policy=KEEP, labels=PROD) if way == "add" else racing.alias(
            "m", "prod", policy=KEEP
        )
    assert experimenting.aliases("m") == {"prod": 2}


def test_the_commands_guard_an_alias_with_or_without_a_receipt(registry, tmp_path):
    add(registry, layers(1), labels=PROD)
    save(PLAIN, tmp_path / "m.onnx")
    (tmp_path / "c.toml").write_text("[policy]\nkeep_signature = true")
    add(registry, PLAIN)
    assert run_cli(tmp_path, "add", "m.onnx", "--config", "c.toml").returncode == 0
    for command in (["add", "m.onnx", "--alias", "prod"], ["alias", "m", "prod"]):
        ran = run_cli(tmp_path, *command, "--config", "c.toml")
        assert (ran.returncode, "since m@1" in ran.stdout + ran.stderr) == (1, True)
    assert (run_cli(tmp_path, "alias", "m", "prod").returncode, registry.aliases("m")) == (0, {"prod": 2})


def test_check_publishes_only_what_agrees(registry, monkeypatch):
    checked = Policy(check=True)
    assert add(registry, layers(1), policy=checked).status == "published"
    with refused("policy", "cannot be checked: onnxruntime cannot load"):
        add(
            registry,
            model("g (float[2] x) => (float[2] y) { y = my.Op(x) }", domains={"my": 1}),
            policy=checked,
        )
    run = ingest.phases.run

    def miscompiled(*arguments):
        graph = run(*arguments)
        graph.nodes[0].op = ingest.ops.Abs()
        return graph

    monkeypatch.setattr(ingest.phases, "run", miscompiled)
    monkeypatch.setattr("ingest.job.graph_cache._known", {})
    with refused("policy", r"differ in y \(policy.check"):
        add(registry, PLAIN, policy=checked)
    assert len(registry.versions("m")) == 1
    add(registry, PLAIN)
    with refused("policy", "differ in y"):
        registry.copy("m", registry, name="copy", policy=checked)


async def test_a_bundle_is_judged_whole_and_a_receipt_does_not_outlast_a_policy(registry, tmp_path):
    folder = tmp_path / "bundle"
    for name in "abc":
        save(layers(1), folder / f"{name}.onnx")
    (folder / "vocabulary").write_bytes(bytes(50_000))
    async with ingest.Pipeline(registry, jobs=1, policy=Policy(check=True)) as pipeline:
        await pipeline.add(folder, "m", bundle=True)
    policy = Policy(denied_operators=("Relu",), max_bytes=50_000, keep_signature=True)
    async with ingest.Pipeline(registry, jobs=1, policy=policy) as pipeline:
        with refused("policy", "max_bytes"):
            await pipeline.add(folder, "m", bundle=True, options=ingest.Options())
        (folder / "c.onnx").unlink()
        onnx.save(PLAIN, folder / "b.onnx")
        with pytest.raises(ingest.IngestError) as caught:
            await pipeline.add(folder, "m", bundle=True)
    for reason in (
        "b.onnx: it uses Relu",
        "b.onnx: the input 'x0' is gone",
        "part c.onnx is gone",
        "max_bytes",
    ):
        assert caught.value.message.count(reason) == 1
    with refused("policy", "a.onnx: it uses MatMul.*b.onnx.*c.onnx"):
        registry.copy("m", tmp_path / "other", policy=Policy(denied_operators=("MatMul",)))


def test_the_commands_take_it_from_the_configuration(tmp_path):
    save(layers(1), tmp_path / "m.onnx")
    (tmp_path / "c.toml").write_text("[policy]\nmax_opset = 13")
    assert run_cli(tmp_path, "add", "m.onnx").returncode == 0
    for command in (["add", "m.onnx"], ["copy", "m", "--to", "other"], ["rebuild", "m"]):
        ran = run_cli(tmp_path, *command, "--config", "c.toml", "--json")
        assert (ran.returncode, '"code": "policy"' in ran.stdout) == (1, True)


def test_a_wrong_policy_is_refused_at_once(registry):
    with refused("invalid-option", "denied_operators"):
        ingest.Pipeline(registry, policy=Policy(denied_operators="Loop"))
