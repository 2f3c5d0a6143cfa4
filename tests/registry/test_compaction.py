"""What `compact` chooses to do, and that every reader still gets the same."""

import json
import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zarr

import ingest
from ingest.registry.compaction.chains import Chains
from ingest.storage.files import size_of
from ingest.tensor_store.deltas import LONGEST_CHAIN, delta_sizes
from tests.support.commands import invoke_cli
from tests.support.models import model
from tests.support.registries import add, save, sources, tree
from tests.support.serving import model_url, serving
from tests.support.tuning import (
    add_all,
    afresh,
    assert_whole,
    bases,
    digests,
    forms,
    net,
    nightly,
    tables,
    tuned,
    weights,
)


def longest_chain(registry):
    chains = Chains(delta_sizes(registry.repository.storage))
    return max(map(chains.length, chains.bases.values()))


def test_only_cold_versions_are_compacted_and_undo_restores_them(anywhere):
    expected = add_all(anywhere, nightly(4, count=1))
    anywhere.alias("m@2", "prod")
    manifests, before = anywhere.versions("m"), anywhere.usage().stored_bytes
    report = anywhere.compact()
    assert [forms(anywhere, ref) for ref in expected] == [{"delta"}, {"plain"}, {"delta"}, {"plain"}]
    assert (report.compacted, report.restored, report.ok) == (2, 0, True)
    assert report.after_bytes < 0.5 * report.before_bytes
    assert before - anywhere.usage().stored_bytes == pytest.approx(report.saved_bytes, rel=0.02)
    assert (anywhere.versions("m"), anywhere.gc().arrays, anywhere.compact().compacted) == (manifests, 0, 0)
    assert_whole(anywhere, expected)
    assert anywhere.compact(undo=True).restored == 2
    assert {form for ref in expected for form in forms(anywhere, ref)} == {"plain"}
    assert anywhere.usage().stored_bytes == before
    assert_whole(anywhere, expected)


def test_the_usage_of_one_model_lists_only_its_own_deltas(registry, monkeypatch):
    add_all(registry, nightly(3))
    registry.compact()
    registry.remove("m@3")  # it stays as a base
    alone = registry.usage().stored_bytes
    add_all(registry, nightly(2, seed=5), "other")
    registry.compact("other")
    walked, walk = [], registry.repository.storage.walk
    monkeypatch.setattr(
        registry.repository.storage, "walk", lambda folder: walked.append(folder) or walk(folder)
    )
    assert registry.usage("m").stored_bytes == alone
    assert not [folder for folder in walked for digest in digests(registry, "other@1") if digest in folder]


def test_a_dry_run_estimates_and_changes_nothing(registry):
    add_all(registry, nightly(3, side=400))
    for undo in (False, True):
        before = tree(registry.path)
        estimate = registry.compact(undo=undo, dry_run=True)
        assert tree(registry.path) == before
        report = registry.compact(undo=undo)
        assert (estimate.compacted, estimate.restored) == (report.compacted, report.restored)
        assert estimate.saved_bytes == pytest.approx(report.saved_bytes, rel=0.05)


@pytest.mark.parametrize("opened_first", [False, True])
def test_every_reader_gets_the_same(anywhere, tmp_path, opened_first):
    tensors, protos = weights(side=600), nightly(2, side=600)
    add_all(anywhere, protos)
    afresh(anywhere).open("m@1").export(tmp_path / "before.onnx")
    x = tensors[1][:2]
    (expected,) = anywhere.open("m@1").session().run(None, {"x0": x})
    model = afresh(anywhere).open("m@1")
    if opened_first:
        mapped, array = model.tensors["w1"].numpy(), model.zarr()["w0"]
        assert model.tensors["w0"].mapped_at()
    anywhere.compact()
    assert forms(anywhere, "m@1") == {"delta"}
    np.testing.assert_array_equal(model.session().run(None, {"x0": x})[0], expected)
    if opened_first:
        np.testing.assert_array_equal([array[:], mapped], tensors)
    np.testing.assert_array_equal(model.zarr()["w0"][290:310, 5], tensors[0][290:310, 5])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model.tensors["w1"])).numpy(), tensors[1])
    model.export(tmp_path / "after.onnx")
    assert (tmp_path / "after.onnx").read_bytes() == (tmp_path / "before.onnx").read_bytes()
    content, file = protos[0].SerializeToString(), model.files["model.onnx"]
    for start, length in [(0, 10), (479_000, 3000), (1_439_000, 700_000), (len(content) - 5, 99)]:
        assert file.read(start, length) == content[start : start + length]
    assert anywhere.rebuild("m@1").manifest.digest == model.manifest.digest


def test_a_reader_goes_on_when_the_delta_goes(registry):
    tensors = weights(1, 1500)
    add_all(registry, [net(tensors), net(tuned(tensors, 0))])
    registry.compact()
    windows = registry.open("m@1").tensors["w0"].windows(0, tensors[0].nbytes)
    first = next(windows)
    registry.compact(undo=True)
    assert first + b"".join(windows) == tensors[0].tobytes()


def test_every_kind_of_number_with_its_odd_patterns(registry):
    rng, old, new = np.random.default_rng(0), [], []
    floats = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, ml_dtypes.float8_e5m2, np.complex64]
    for dtype in map(
        np.dtype, [*floats, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.int64, np.uint64]
    ):
        bits = np.frombuffer(rng.bytes(65537 * dtype.itemsize), f"u{dtype.itemsize}").copy()
        top = 8 * dtype.itemsize - 16
        bits[:65536] = rng.permutation(65536).astype(bits.dtype) << max(
            top, 0
        )  # with all NaNs, and both zeros
        old.append(bits.view(dtype))
        new.append((bits + rng.integers(-1, 2, len(bits)).astype(bits.dtype)).view(dtype))
    expected = add_all(registry, [tables(old), tables(new)])
    assert registry.compact().compacted == len(old)
    assert bases(registry, "m@1") == digests(registry, "m@2")
    assert_whole(registry, expected)


def test_one_changed_row_costs_next_to_nothing(registry):
    embedding = np.random.default_rng(0).normal(size=(4000, 256)).astype(np.float32)
    changed = embedding.copy()
    changed[1234] = 0
    expected = add_all(registry, [tables([embedding]), tables([changed])])
    registry.compact()
    assert size_of(registry.path / "deltas") < 0.001 * embedding.nbytes
    assert_whole(registry, expected)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 2, 0, 3, 1], [0, None, 1, 2, 3, 4]])
def test_tensors_are_paired_though_renamed_moved_or_joined_by_others(registry, order):
    old = weights(5)
    new = [weights(1, seed=9)[0] if place is None else tuned(old, 0)[place] for place in order]
    add_all(registry, [net(old), net(new, first=2)])
    registry.compact()
    assert bases(registry, "m@1") == [digests(registry, "m@2")[order.index(place)] for place in range(5)]


@pytest.mark.parametrize("rows", [990, 1010])
def test_an_embedding_with_other_tokens_still_has_a_base(registry, rows):
    embedding = np.random.default_rng(0).normal(size=(1010, 256)).astype(np.float32)
    expected = add_all(registry, [tables([embedding[:1000]]), tables([embedding[:rows]])])
    assert registry.compact().after_bytes < 0.02 * embedding.nbytes
    assert_whole(registry, expected)


def test_with_no_useful_base_a_tensor_is_compressed_alone_or_left(registry):
    noise = [np.random.default_rng(seed).integers(0, 256, (400, 400), np.uint8) for seed in (0, 1)]
    expected = add_all(registry, [tables([*weights(1, seed=seed), noise[seed]]) for seed in (0, 1)])
    report = registry.compact()
    assert (report.compacted, forms(registry, "m@1")) == (1, {"alone", "plain"})
    assert report.after_bytes < 0.87 * report.before_bytes
    assert_whole(registry, expected)


def test_a_given_base_and_a_pattern(registry):
    pretrained = weights()
    expected = add_all(registry, [net(pretrained), net(weights(seed=5))], "base")
    expected |= add_all(registry, [net(tuned(pretrained, 1)), net(weights(seed=6))], "team/a")
    assert registry.compact("team/*").compacted == 2
    assert (forms(registry, "team/a@1"), forms(registry, "base@1")) == ({"alone"}, {"plain"})
    assert registry.compact(base="base@1").compacted == 2
    assert (bases(registry, "team/a@1"), forms(registry, "base@1")) == (
        digests(registry, "base@1"),
        {"plain"},
    )
    registry.compact(base="team/a@1")  # a circle would lose both
    assert (forms(registry, "team/a@1"), forms(registry, "base@1")) == ({"delta"}, {"alone"})
    assert_whole(registry, expected)


def test_a_tensor_that_another_model_serves_stays_plain(registry):
    add_all(registry, nightly(2))
    add_all(registry, nightly(1), "other")
    assert registry.compact("m").compacted == 0


@pytest.mark.parametrize("every", [1, 3, 18])
def test_chains_stay_short_and_few_nights_cost_a_whole_tensor(registry, every):
    expected = {}
    for night, proto in enumerate(nightly(18, count=1), 1):
        expected |= add_all(registry, [proto])
        if night % every == 0:
            registry.compact()
            assert night == 1 or longest_chain(registry) <= LONGEST_CHAIN
    found = [form for ref in expected for form in forms(registry, ref)]
    assert found.count("delta") >= 16
    assert found.count("plain") == 1
    assert_whole(registry, expected)


def test_removing_a_base_loses_nothing_and_the_next_run_frees_it(anywhere):
    expected = add_all(anywhere, nightly(2, count=1))
    anywhere.compact()
    expected |= add_all(anywhere, nightly(3, count=1)[2:])
    before = anywhere.usage().stored_bytes
    del expected[anywhere.remove("m@2")[0]]
    assert anywhere.gc().arrays == 0
    assert anywhere.usage().stored_bytes == pytest.approx(before, rel=0.02)
    assert_whole(anywhere, expected)
    anywhere.compact()
    assert (bases(anywhere, "m@1"), anywhere.gc().arrays) == (digests(anywhere, "m@3"), 1)
    assert_whole(anywhere, expected)
    anywhere.remove("m", all_versions=True)
    assert anywhere.gc().arrays == 2
    assert [*anywhere.repository.storage.walk("deltas"), *anywhere.repository.storage.walk("values")] == []


@pytest.mark.parametrize("way", ["add", "alias", "remove"])
def test_what_is_hot_again_is_plain_again(anywhere, way):
    expected = add_all(anywhere, nightly(2, count=1))
    anywhere.compact()
    if way == "add":
        expected |= add_all(anywhere, nightly(1, count=1), "other")
    elif way == "alias":
        anywhere.alias("m@1", "prod")
    else:
        del expected[anywhere.remove("m@2")[0]]
    if way == "add" or (way == "alias" and anywhere.repository.store.reads_in_place):
        assert "plain" in forms(anywhere, "m@1")
        assert afresh(anywhere).open("m@1").tensors["w0"].mapped_at()
    assert_whole(anywhere, expected)
    assert (anywhere.compact().restored, forms(anywhere, "m@1")) == (1, {"plain"})
    anywhere.gc()
    assert_whole(anywhere, expected)


def test_copy_and_mirror_from_and_to_compacted_registries(anywhere, tmp_path):
    expected = add_all(anywhere, nightly(3))
    anywhere.compact()
    afresh(anywhere).copy("m@1", copy := ingest.Registry(tmp_path / "copy"))
    assert_whole(copy, {"m@1": expected["m@1"]})
    afresh(anywhere).mirror(mirror := ingest.Registry(tmp_path / "mirror"))
    assert mirror.compact().compacted == 4
    assert anywhere.mirror(mirror) == []
    expected |= add_all(anywhere, nightly(4)[3:])
    assert [step.version for step in anywhere.mirror(mirror)] == [4]
    assert_whole(mirror, expected)


def test_packs_and_compressed_arrays(registry):
    old = weights(12, 64)
    expected = {}
    for tensors in (old, tuned(old, 0)):
        expected[add(registry, net(tensors), compress=True).manifest.ref] = net(tensors).SerializeToString()
    report = registry.compact()
    assert report.after_bytes < 0.5 * report.before_bytes > 0.4 * sum(each.nbytes for each in old)
    model = registry.open("m@1")
    np.testing.assert_array_equal([data.numpy() for data in model.tensors.values()], old)
    np.testing.assert_array_equal(model.zarr()["w3"][:], old[3])
    assert_whole(registry, expected)


def test_a_weight_that_only_the_source_has_is_paired_too(registry):
    text = "g (float[N, 160] x) => (float[N, 160] y) { y = MatMul(x, w) }"
    expected = add_all(
        registry, [model(text, w=w, unused=other) for w, other in (weights(), tuned(weights(), 0))]
    )
    old, new = (registry.open(ref).manifest for ref in expected)
    assert (len(old.arrays), len(old.weights), registry.compact().compacted) == (2, 1, 2)
    assert {base for found in delta_sizes(registry.repository.storage).values() for base in found} == {
        *new.arrays
    }
    assert_whole(registry, expected)


def test_a_bundle_with_weights_in_a_side_file(registry, tmp_path):
    tensors, trees = weights(3), []
    for night in range(2):
        folder = tmp_path / str(night)
        first, second, side = tensors = tuned(tensors, night)
        save(net([first], night), folder / "onnx/encoder.onnx", "encoder.data")
        save(net([second], night), folder / "onnx/decoder.onnx")
        (folder / "model.safetensors").write_bytes(b"a header" + side.tobytes())
        trees.append(tree(folder))
        assert (
            invoke_cli("add", folder, "--bundle", "--name", "b", "--registry", registry.path).exit_code == 0
        )
    report = registry.compact()
    assert (report.compacted, report.after_bytes < 0.5 * report.before_bytes) == (3, True)
    registry.open("b@1").export(tmp_path / "out", original=True)
    assert tree(tmp_path / "out") == trees[0]


def test_versions_of_format_1(tmp_path):
    registry = ingest.Registry(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "old"))
    expected = sources(registry)
    for name in {ref.partition("@")[0] for ref in expected}:
        for alias in registry.aliases(name):
            registry.unalias(name, alias)
        expected |= add_all(registry, nightly(1), name)
    assert registry.compact().compacted
    registry.gc()
    assert_whole(registry, expected)
    registry.compact(undo=True)
    assert_whole(registry, expected)


def test_stock_zarr_and_the_specification_decode_a_delta(registry):
    old = weights(1, 701)[0]
    new = tuned([old], 0)[0]
    new[:400] = old[:400]
    add_all(registry, [net([old]), net([new])])
    registry.compact()
    (folder,) = registry.path.glob("deltas/*/*/*")
    delta = zarr.open_array(folder, mode="r")
    count, blocks = delta.attrs["count"], []
    for rows in delta[:]:
        folded = np.zeros(count, np.int64)
        for number, row in enumerate(rows):
            is_set, plane = np.unpackbits(row[: count // 8], bitorder="little") == 1, row[count // 8 :]
            folded[is_set if is_set.any() else ...] += (
                plane[: is_set.sum() or None].astype(np.int64) << 8 * number
            )
        blocks.append(np.where(folded % 2, -(folded + 1) // 2, folded // 2))

    def mirrored(numbers):
        return np.where(numbers < 0, numbers ^ 0x7FFFFFFF, numbers)

    base = zarr.open_array(registry.repository.store.folder(delta.attrs["base"]), mode="r")[:]
    numbers = np.concatenate(blocks)[: old.size] + mirrored(base.ravel().view(np.int32))
    assert mirrored(numbers.astype(np.int32)).tobytes() == old.tobytes()


def test_a_service_and_its_clients_read_deltas(registry, tmp_path):
    expected = add_all(registry, nightly(3, side=600))
    registry.compact()
    with serving(tmp_path) as served:
        part = served.get(f"{model_url('m@1')}/-/tensors/w1", headers={"Range": "bytes=479000-481000"})
        assert part.content == weights(side=600)[1].tobytes()[479000:481001]
        assert served.get(f"{model_url('m@2')}/-/original").content == expected["m@2"]
        client = ingest.Registry(served.url, cache_bytes=1 << 20)
        assert sources(client) == expected
        with pytest.raises(ingest.IngestError, match="compact"):
            client.compact()
        client.alias("m@1", "prod")
    assert "plain" in forms(registry, "m@1")


def test_the_command(registry):
    def run(*arguments, status=0):
        result = invoke_cli("compact", *arguments, "--registry", registry.path)
        assert result.exit_code == status, result.output
        return result.output

    assert "no registry" in run(status=1)
    add_all(registry, nightly(2))
    assert run("--dry-run").startswith("would compact 2 tensors: ")
    assert json.loads(run("m", "--base", "m@2", "--json"))["compacted"] == 2
    assert run().startswith("nothing to compact")
    assert run("--undo").startswith("restored 2 tensors: ")
    assert "without @" in run("m@1", status=1)
    assert "[unknown-model]" in run("--base", "other", status=1)
    assert "no base" in run("--undo", "--base", "m", status=2)
