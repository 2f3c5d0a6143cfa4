"""Aliases, tags, removal, collection, verification, differences and rebuilding."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingest
from tests.support.injection import injected
from tests.support.models import model
from tests.support.registries import add, chunk_file, flip, layers, original, refused, square, tree
from tests.support.running import wait_until


@pytest.fixture
def filled(registry):
    """m@1 and m@2 share their first weight with org/n@1."""
    for name, seeds in [("m", (1, 2)), ("m", (1, 3)), ("org/n", (1,))]:
        add(registry, layers(*seeds), name)
    return registry


def refs(registry, *pattern, **filters):
    return [manifest.ref for manifest in registry.list(*pattern, **filters)]


def test_aliases_move(filled):
    filled.alias("m@1", "prod")
    assert (filled.open("m@prod").version, filled.open("m@1").aliases) == (1, ["prod"])
    filled.alias("m", "prod")
    assert filled.aliases("m") == {"prod": 2}
    filled.unalias("m", "prod")
    with refused("unknown-model"):
        filled.open("m@prod")


@pytest.mark.parametrize("alias", ["3", "", "../x", "a@b"])
def test_bad_aliases(filled, alias):
    with refused("invalid-name"):
        filled.alias("m", alias)


def test_tags_and_filters(filled):
    add(filled, model("g (float[2] x) => (y) { y = Relu(x) }"), "org/relu")
    filled.tag("m@1", {"stage": "old", "team": "a"})
    filled.tag("m", {"stage": "new", "gone": "soon"})
    assert filled.tag("m", {"gone": None}) == filled.open("m").tags == {"stage": "new"}
    assert refs(filled) == ["m@2", "org/n@1", "org/relu@1"]
    assert refs(filled, "org/*") == refs(filled, after="m") == ["org/n@1", "org/relu@1"]
    assert refs(filled, "org/*", operators=["Relu"]) == ["org/relu@1"]
    assert refs(filled, tags={"stage": "old"}) == []
    assert refs(filled, tags={"stage": "old"}, all_versions=True) == ["m@1"]
    assert refs(filled, tags={"stage": None}, all_versions=True) == ["m@1", "m@2"]


def test_a_lone_operator_is_not_taken_for_its_letters(filled):
    add(filled, model("g (float[2] x) => (y) { y = Sin(x) }"), "sine")
    assert refs(filled, operators="Sin") == ["sine@1"]


@pytest.mark.parametrize("value", [0, False, 0.9, b"", "\udcff"])
def test_a_tag_that_is_no_text_is_refused(filled, value):
    with refused("invalid-name"):
        filled.tag("m", {"score": value})
    assert filled.open("m").tags == {}


def test_naming_one_version_never_removes_all(filled):
    with refused("invalid-option"):
        filled.remove("m@1", all_versions=True)
    assert len(filled.versions("m")) == 2


def test_usage_counts_what_is_shared_once(filled):
    usage = filled.usage()
    on_disk = sum(
        len(content) for name, content in tree(filled.path).items() if name.startswith(("models", "values"))
    )
    assert usage.stored_bytes == on_disk
    assert usage.logical_bytes == 2 * layers(1, 2).ByteSize() + layers(1).ByteSize()
    assert sum(map(usage.share, filled.list(all_versions=True))) == pytest.approx(on_disk, abs=3)


def test_a_number_is_never_given_out_again(filled):
    assert filled.remove("m") == ["m@2"]
    assert filled.open("m").version == 1
    assert filled.remove("m", all_versions=True) == ["m@1"]
    filled.gc()
    assert refs(filled) == ["org/n@1"]
    assert add(filled, layers(1, 3)).manifest.version == 3
    with refused("unknown-model"):
        filled.open("m@2")


def test_an_alias_protects_its_version(filled):
    filled.alias("m@1", "prod")
    with refused("aliased", "m@1 has the alias prod"):
        filled.remove("m", all_versions=True)
    with refused("aliased", "m@1 has the alias prod"):
        filled.remove("m@1", force="production")
    assert len(filled.versions("m")) == 2
    filled.remove("m@prod", force=True)
    assert (filled.aliases("m"), refs(filled, "m", all_versions=True)) == ({}, ["m@2"])


def test_gc_takes_only_what_nobody_needs(filled):
    filled.remove("m@1")
    (dead := filled.path / "staging" / "dead").mkdir()
    (dead / "debris").write_bytes(bytes(1000))
    before = tree(filled.path)
    planned = filled.gc(dry_run=True)
    assert tree(filled.path) == before
    with filled.repository.lease() as live:
        done = filled.gc()
        assert live.folder.is_dir()
    assert (planned.arrays, planned.dead_jobs) == (done.arrays, done.dead_jobs) == (1, 1)
    freed = sum(map(len, before.values())) - sum(map(len, tree(filled.path).values()))
    assert planned.freed_bytes == done.freed_bytes == freed
    assert filled.verify().ok


@pytest.mark.parametrize(("step", "collected"), [("claim", 1), ("put_all_if_absent", 0)])
def test_gc_in_the_middle_of_an_ingestion(filled, step, collected):
    filled.remove("m@1")
    reports = []
    add(injected(filled).before(step, lambda: reports.append(filled.gc())), layers(1, 2), "again")
    assert [report.arrays for report in reports] == [collected]
    assert original(filled, "again") == layers(1, 2).SerializeToString()


def test_an_ingestion_waits_for_a_collector_that_has_condemned_its_tensor(filled):
    filled.remove("m@1")
    adding = []

    def add_meanwhile():
        adding.append(pool.submit(add, filled, layers(2), "again"))
        wait_until(lambda: filled.repository.storage.leases.claimed())

    with ThreadPoolExecutor(1) as pool:
        assert injected(filled).before("_delete", add_meanwhile).gc().arrays == 1
    assert [future.result().new_bytes for future in adding] == [4096]
    assert filled.verify().ok


def test_a_collector_that_is_stuck_loses_its_lease_and_deletes_nothing(filled, monkeypatch):
    filled.remove("m@1")
    monkeypatch.setenv("ONNX_INGEST_LEASE_SECONDS", "0.1")
    with refused("unwritable"):
        injected(filled).before("_delete", lambda: add(filled, layers(2), "again")).gc()
    assert (filled.verify().ok, original(filled, "again")) == (True, layers(2).SerializeToString())


def test_a_job_that_lost_its_folder_cannot_publish(filled):
    with refused("unwritable"):
        add(
            injected(filled).before("put_all_if_absent", lambda: shutil.rmtree(filled.path / "staging")),
            layers(7),
        )
    assert filled.open("m").version == 2


def test_verify_names_the_versions_and_adding_heals(filled):
    flip(chunk_file(filled, "org/n"), 9)
    for _ in range(2):
        assert [problem.versions for problem in filled.verify().problems] == [["m@1", "m@2", "org/n@1"]]
    filled.gc()
    assert len(filled.repository.store.suspects()) == 1
    healed = add(filled, layers(1), "org/n")
    assert (healed.status, healed.new_bytes, filled.verify().ok) == ("unchanged", 4096, True)
    assert not filled.repository.store.suspects()


@pytest.mark.parametrize("file", ["c.0.0", "zarr.json"])
def test_a_cut_array_is_healed_without_verify(filled, file):
    chunk_file(filled, "org/n").with_name(file).write_bytes(b"{")
    add(filled, layers(1), "org/n")
    assert filled.verify().ok


def test_a_damaged_document_is_healed(filled):
    flip(filled.path / "models" / "m" / "2", -50)
    assert [problem.versions for problem in filled.verify().problems] == [["m@2"]]
    assert (add(filled, layers(1, 3)).status, filled.verify().ok) == ("unchanged", True)


@pytest.mark.parametrize(
    "harm", [lambda path: flip(path, 50), lambda path: path.unlink()], ids=["flip", "loss"]
)
def test_a_damaged_manifest_stops_gc_and_nothing_else(filled, harm):
    filled.tag("m@2", {"a": "b"})
    harm(filled.path / "models" / "m" / "2")
    assert "org/n@1" in refs(filled, on_error=lambda error: None)
    assert [problem.versions for problem in filled.verify().problems] == [["m@2"]]
    with refused("damaged", "m@2"):
        filled.gc()
    assert add(filled, layers(1, 3)).manifest.version == 3
    filled.remove("m@2")
    assert (filled.gc().arrays, filled.verify().ok) == (0, True)


def test_diff_reads_no_weight(registry):
    text = "g (float[{}, 32] x) => (y) {{ a = Mul(x, v) b = Add(a, w) c = Sub(b, bias) y = {}(c) }}"
    same = square(1)
    add(registry, model(text.format("N", "Relu"), v=same, w=square(2), bias=np.float32([1])))
    add(registry, model(text.format("M", "Tanh"), v=same, w=square(3), bias=np.float32([2])))
    shutil.rmtree(registry.repository.store.path)
    changes = {(c.section, c.name): (c.before, c.after) for c in registry.diff("m@1", "m@2")}
    assert [name for section, name in changes if section == "tensor"] == ["w", "bias"]
    assert changes["input", "x"] == ("float32[N, 32]", "float32[M, 32]")
    assert (changes["operator", "Relu"], changes["operator", "Tanh"]) == (("1", None), (None, "1"))
    assert registry.diff("m", "m@2") == []


def test_rebuild_equals_adding_the_source(filled):
    options = ingest.Options(dims={"N": 5})
    rebuilt = filled.rebuild("m@1", options)
    assert (rebuilt.manifest.ref, rebuilt.manifest.provenance.rebuilt_from, rebuilt.new_bytes) == (
        "m@3",
        1,
        0,
    )
    assert rebuilt.manifest.digest == add(filled, layers(1, 2), "direct", options).manifest.digest
    assert filled.rebuild("m").status == "unchanged"


def test_labels_keep_their_history(filled):
    filled.alias("m@1", "prod", actor="ci")
    for _ in range(2):
        filled.alias("m@2", "prod", actor="deploy")
    filled.tag("m@2", {"a": "b"}, actor="ci")
    filled.remove("m@2", force=True, actor="admin")
    events = [(each.actor, each.action, each.version, each.previous) for each in filled.labels("m").events()]
    assert events == [
        ("ci", "alias", 1, None),
        ("deploy", "alias", 2, 1),
        ("ci", "tag", 2, None),
        ("admin", "unalias", 2, None),
    ]


def test_an_alias_cannot_slip_in_while_its_version_is_removed(filled):
    def alias():
        with refused("unknown-model", "being removed"):
            filled.alias("m@2", "prod")

    racing = injected(filled).before("put", alias, "models/m/2")
    assert (racing.remove("m@2"), filled.aliases("m"), filled.verify().ok) == (["m@2"], {}, True)
