"""Copies, variants, fine-tunes and models of one graph."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingest
from tests.support.commands import invoke_cli
from tests.support.models import model
from tests.support.registries import add, chunk_file, refused, save
from tests.support.running import run_cli
from tests.support.tuning import net, tables, weights
from tests.support.variants import derive

BASE = weights(6, 64)


def moved(tensors, by=0.1, seed=1):
    """Every number changes, by this part of their usual size."""
    rng = np.random.default_rng(seed)
    return [(each + rng.normal(0, by * 0.05, each.shape)).astype(each.dtype) for each in tensors]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.05, shape).astype(np.float32)


def relations(registry, ref="base"):
    return {row["name"]: row["relation"] for row in registry.related(ref)}


def with_relu(proto):
    last = proto.graph.output[0].name
    proto.graph.node.append(onnx.helper.make_node("Relu", [last], ["positive"]))
    proto.graph.output[0].name = "positive"
    return proto


OTHERS = {
    "the same file": (net(BASE), "copy"),
    "other names of tensors": (net(BASE, first=7), "copy"),
    "the same weights in another graph": (with_relu(net(BASE)), "variant"),
    "all weights tuned": (net(moved(BASE), first=3), "fine-tune"),
    "tuned far": (net(moved(BASE, 0.4)), "fine-tune"),
    "the last layer tuned": (net([*BASE[:5], *moved(BASE[5:])]), "fine-tune"),
    "a new head": (net([*moved(BASE[:5]), normal(64, 10)]), "fine-tune"),
    "a new head that outweighs the rest": (net([*BASE, normal(64, 1000)]), "fine-tune"),
    "a new first layer": (net([normal(64, 64), *moved(BASE)]), "fine-tune"),
    "trained apart": (net(weights(6, 64, seed=1)), "same-graph"),
    "trained apart, but for one layer": (net([BASE[0], *weights(5, 64, seed=2)]), "same-graph"),
    "another graph": (net(weights(5, 64, seed=3)), None),
    "one of its tensors": (net(BASE[:1]), None),
}


@pytest.mark.parametrize("case", OTHERS)
def test_a_relation_holds_both_ways(registry, case):
    proto, relation = OTHERS[case]
    add(registry, net(BASE), "base")
    add(registry, proto, "other")
    assert (relations(registry).get("other"), relations(registry, "other").get("base")) == (
        relation,
        relation,
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, np.int8])
def test_weights_of_any_dtype(registry, dtype):
    scale = 800 if dtype is np.int8 else 1
    for name, tensors in {"base": BASE, "tuned": moved(BASE), "apart": weights(6, 64, seed=1)}.items():
        add(registry, tables([(each * scale).clip(-127, 127).astype(dtype) for each in tensors]), name)
    assert relations(registry) == {"tuned": "fine-tune", "apart": "same-graph"}


def test_numbers_of_one_size_are_no_sign_of_descent(registry):
    for name, seed in (("base", 0), ("apart", 1)):
        add(registry, tables([1 + each / 100 for each in weights(4, 64, seed)]), name)
    assert relations(registry) == {"apart": "same-graph"}


@pytest.mark.parametrize("filler", [0.0, -1e9])
def test_padding_in_the_same_places_is_no_sign_of_descent(registry, filler):
    mask = np.tri(64, dtype=np.float32)
    for name, tensors in {"base": BASE, "tuned": moved(BASE), "apart": weights(6, 64, seed=1)}.items():
        add(
            registry,
            net([each * mask + filler * (1 - mask) if filler else each * mask for each in tensors]),
            name,
        )
    assert relations(registry) == {"tuned": "fine-tune", "apart": "same-graph"}


def test_a_tiny_tensor_in_common_is_no_sign_of_descent_if_all_others_are_tinier(registry):
    for name, count in (("base", 30), ("other", 31)):
        add(registry, tables([np.arange(300, dtype=np.float32)[:, None], *weights(count, 16, count)]), name)
    assert relations(registry) == {}


def test_a_bundle_that_has_the_file_is_a_copy(registry, tmp_path):
    for name, tensors in (("a", BASE), ("b", BASE[:2] + weights(1, 64, seed=1))):
        save(net(tensors), tmp_path / f"b/{name}.onnx")
    run_cli(tmp_path, "add", "b", "--bundle")
    add(registry, net(BASE), "base")
    assert (relations(registry), relations(registry, "b")) == ({"b": "copy"}, {"base": "copy"})


def test_one_large_table_in_common_is_no_sign_of_descent(registry):
    for name, seed in (("base", 0), ("apart", 1)):
        add(registry, tables([normal(2000, 64), *weights(3, 64, seed)]), name)
    assert relations(registry) == {"apart": "same-graph"}


def test_a_table_may_gain_rows(registry):
    table = normal(2000, 64)
    add(registry, tables([table, *BASE]), "base")
    add(registry, tables(moved([np.concatenate([table, normal(3, 64)]), *BASE])), "tuned")
    assert registry.related("base") == [
        {"name": "tuned", "version": 1, "relation": "fine-tune", "share": 1.0}
    ]


def test_a_small_tensor_or_an_attribute_tells_a_copy_from_another_model(registry):
    def biased(bias, alpha=0.1):
        text = f"g (float[N,64] x) => (y) {{ p = MatMul(x, w) q = Add(p, b) y = Elu<alpha = {alpha}>(q) }}"
        return model(text, w=BASE[0], b=np.full(64, bias, np.float32))

    for name, proto in {"base": biased(1), "bias": biased(2), "alpha": biased(1, 0.2)}.items():
        add(registry, proto, name)
    add(registry, biased(1), "raw", ingest.Options(simplify=False))
    assert relations(registry) == {"raw": "copy", "alpha": "variant", "bias": "fine-tune"}


def test_branches_count_toward_the_graph(registry):
    def branching(x, operator):
        then = f"then_branch = t () => (a) {{ a = {operator}({x}) }}"
        arms = f"{then}, else_branch = e () => (b) {{ b = Neg({x}) }}"
        return model(f"g (bool c, float[2] {x}) => (y) {{ y = If<{arms}>(c) }}")

    for name, proto in {
        "base": branching("x", "Abs"),
        "same": branching("z", "Abs"),
        "not": branching("x", "Exp"),
    }.items():
        add(registry, proto, name)
    assert relations(registry) == {"same": "copy"}


def test_variants_stay_joined_when_their_parent_is_removed(registry):
    add(registry, net(BASE), "base")
    derive(registry, "base", "half", weights="float16", check=False)
    derive(registry, "base", "fixed", dims={"N": 1})
    derive(registry, "fixed", "small", weights="int8", check=False)
    assert [(row["name"], row["relation"], row["share"]) for row in registry.related("base")] == [
        ("fixed", "variant", 1.0),
        ("half", "variant", 0.0),
        ("small", "variant", 0.0),
    ]
    registry.remove("base")
    assert relations(registry, "small") == {"fixed": "variant", "half": "variant"}


@pytest.mark.parametrize("form", ["plain", "packed", "compressed", "compacted"])
def test_samples_come_from_any_form_and_nothing_is_downloaded(anywhere, form, tmp_path):
    tensors = weights(9, 40) if form == "packed" else weights(2, 600)
    tensors = [each.astype(np.float16).astype(np.float32) for each in tensors]
    for proto in (net(tensors), net([each * np.float32(1.001) for each in tensors])):
        add(anywhere, proto, "base", compress=form == "compressed")
    if form == "compacted":
        assert anywhere.compact().compacted
    rows = ingest.Registry(anywhere.url, cache_dir=tmp_path / "new").related("base")
    assert rows == [{"name": "base", "version": 1, "relation": "fine-tune", "share": 1.0}]
    assert not (tmp_path / "new/tensors").exists()


def test_the_command_goes_on_past_a_lost_tensor(registry):
    for name, seed in (("base", 1), ("lost", 2), ("tuned", 3)):
        add(registry, net(moved(BASE, seed=seed)), name)
    chunk_file(registry, "lost").unlink()
    ran = invoke_cli("related", "base", "--json", "--registry", registry.url)
    assert (ran.exit_code, json.loads(ran.stdout)["name"], "[damaged]" in ran.stderr) == (1, "tuned", True)
    with refused("unknown-model"):
        registry.related("nobody")
