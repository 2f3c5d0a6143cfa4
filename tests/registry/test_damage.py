"""Whatever file is harmed, either users see no change or `verify` says so; and `gc` makes nothing worse."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import ingest
from tests.support.registries import (
    Listening,
    add,
    chunk_file,
    flip,
    layers,
    original,
    refused,
    save,
    sources,
    tree,
)
from tests.support.running import run_cli

HARMS = {
    "first bit": lambda path: flip(path, 0),
    "middle bit": lambda path: flip(path, path.stat().st_size // 2),
    "late bit": lambda path: flip(path, -4),
    "emptied": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}


def all_that_users_read(registry):
    try:
        models = [registry.open(manifest.ref) for manifest in registry.list(all_versions=True)]
        return [
            (
                model.manifest,
                model.aliases,
                model.tags,
                model.graph_json(),
                {path: file.read_bytes() for path, file in model.files.items()},
                {name: data.tobytes() for name, data in model.tensors.items()},
            )
            for model in models
        ]
    except ingest.IngestError as error:
        return error.code


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Both formats, a pack, a shard, a compressed array, a blob, labels, a tombstone and receipts."""
    folder = tmp_path_factory.mktemp("varied")
    registry = ingest.Registry(shutil.copytree(Path(__file__).with_name("format-1"), folder / "registry"))
    registry.remove("long" * 40)
    add(registry, layers(*range(10)), "Org/net")
    add(registry, layers(1, side=520), "m")
    add(registry, layers(2, side=64), "m", compress=True)
    registry.remove(add(registry, layers(20), "m").manifest.ref)
    registry.alias("m@1", "prod")
    registry.tag("m@2", {"team": "speech"})
    (wordy := layers(1, side=2)).doc_string = "word " * 110_000
    assert run_cli(folder, "add", save(wordy, folder / "wordy.onnx")).returncode == 0
    registry.gc()
    return registry.path


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.slow
def test_each_file_in_turn(varied, tmp_path, harm):
    registry = ingest.Registry(shutil.copytree(varied, tmp_path / "registry"))
    expected, files = all_that_users_read(registry), tree(registry.path)
    assert len(expected) == 6
    for name, content in files.items():
        is_unchecked = name == "models/%4frg%2fnet/labels.json" and harm is HARMS["middle bit"]  # format 1's
        if not content or is_unchecked:
            continue
        harm(path := registry.path / name)
        before = all_that_users_read(fresh := ingest.Registry(registry.path))
        try:
            is_reported = not fresh.verify().ok
        except ingest.IngestError:
            is_reported = True
        assert is_reported or before == expected, name
        assert all_that_users_read(fresh) == before, name
        with suppress(ingest.IngestError):
            fresh.gc()
        path.write_bytes(content)
        assert (all_that_users_read(fresh), fresh.verify().problems) == (expected, []), name


@pytest.mark.parametrize("lost", ["models/m/1", "models/m/2", "models/m", "models"])
def test_a_lost_version_stops_gc_until_it_is_removed(anywhere, lost):
    for seed in (1, 2):
        add(anywhere, layers(seed))
    storage = anywhere.repository.storage
    for entry in list(storage.walk("models")):
        if entry.key.startswith(lost):
            storage.delete(entry.key)
    refs = [ref for problem in anywhere.verify().problems for ref in problem.versions]
    assert refs == [f"m@{n}" for n in (1, 2) if f"models/m/{n}".startswith(lost)]
    with refused("damaged", "Nothing is deleted"):
        anywhere.gc()
    assert len(anywhere.repository.store.sizes()) == 2
    for ref in refs:
        anywhere.remove(ref)
    assert (anywhere.gc().arrays, anywhere.verify().ok) == (len(refs), True)
    assert add(anywhere, layers(3)).manifest.version == 3


@pytest.mark.parametrize("lost", ["journal", "models/m/labels.json"], ids=["by its alias", "by the journal"])
def test_a_lost_versions_number_is_not_given_out_again(registry, lost):
    registry.alias(add(registry, layers(1)).manifest.ref, "prod")
    (registry.path / "models/m/1").unlink()
    (registry.path / lost).rename(registry.path / ".away")
    assert add(registry, layers(2)).manifest.version == 2
    if lost != "journal":
        (registry.path / ".away").rename(registry.path / lost)
    with refused("damaged", "m@prod"):
        registry.open("m@prod")


@pytest.mark.parametrize("lost", ["models/%4frg%2fnet/1", "models/%4frg%2fnet/2", "models"])
def test_format_1_has_no_journal_and_still_tells(tmp_path, lost):
    old = ingest.Registry(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old"))
    shutil.rmtree(old.path / lost)
    before = tree(old.path / "values")
    for _ in range(2):
        assert not old.verify().ok
        with refused("damaged"):
            old.gc()
    assert tree(old.path / "values") == before


def test_the_journal_stays_small(registry):
    for number in range(70):
        add(registry, layers(1, side=2), f"m{number}")
    journal = registry.repository.journal.snapshot()
    assert (len(journal.entries) < 10, len(journal.extents())) == (True, 70)


@pytest.mark.parametrize("seeds", [(1,), range(10)], ids=["array", "pack"])
def test_a_fine_tune_heals_what_it_shares(registry, seeds):
    add(registry, base := layers(*seeds))
    flip(chunk_file(registry, "m"), 9)
    (tuned := layers(*seeds)).doc_string = "tuned"
    add(registry, tuned, "tuned")
    assert sources(registry) == {"m@1": base.SerializeToString(), "tuned@1": tuned.SerializeToString()}


def test_a_version_whose_pack_would_be_made_otherwise_now_is_healed_too(registry):
    add(registry, proto := layers(*range(10)))
    add(registry, layers(3), "other")  # which gives one member an array of its own
    flip(chunk_file(registry, "m"), 9)
    assert (add(registry, proto).status, original(registry, "m@1")) == (
        "unchanged",
        proto.SerializeToString(),
    )
    registry.gc()
    assert registry.verify().ok


@pytest.mark.parametrize(
    ("file", "change", "is_reported"),
    [
        ("c.0.0", lambda content: content[:-2] + b"\1\0", True),
        ("zarr.json", lambda content: content.replace(b'"attributes":{', b'"attributes":{"note":1,'), False),
    ],
    ids=["index", "attribute"],
)
def test_intact_bytes_stay_readable(registry, file, change, is_reported):
    add(registry, proto := layers(1, side=600))
    path = chunk_file(registry, "m").with_name(file)
    path.write_bytes(change(path.read_bytes()))
    assert registry.verify().ok != is_reported
    assert original(registry, "m") == proto.SerializeToString()


@pytest.mark.parametrize("side", [32, 600, 2100], ids=["small", "held", "read twice"])
def test_a_file_that_is_written_through_a_mapping_never_gives_wrong_bytes(
    registry, tmp_path, monkeypatch, side
):
    path = save(layers(1, side=side), tmp_path / "m.onnx", "data")
    mapped = np.memmap(tmp_path / "data", np.uint8, "r+")

    def scribble(*counts):
        mapped[[0, -1]] += 1

    scribble()  # only the first write to a page changes the file's times
    try:
        add(registry, path, host=Listening(scribble, monkeypatch))
    except ingest.IngestError as error:
        assert error.code == "source-changed"
    else:
        assert len(registry.open("m").files["data"].read_bytes()) == len(mapped)
    assert registry.verify().ok


def test_the_original_is_checked_against_its_files_digest(registry):
    add(registry, layers(1, 2))
    model = registry.open("m")
    first, second = (part for part in model.files["model.onnx"].recipe.segments if part.array)
    segments = model.files["model.onnx"].recipe.segments
    segments[segments.index(first)] = second  # each tensor is sound, but not the file
    with refused("damaged", "model.onnx does not match"):
        model.files["model.onnx"].read_bytes()


def test_an_alias_of_a_removed_version_is_reported_and_does_not_stop_gc(registry):
    for seed in (1, 2):
        add(registry, layers(seed))
    registry.remove("m@1")
    registry.repository.history("m").relabel(lambda labels: labels.set_alias("prod", 1, None))
    assert (registry.gc().arrays, [problem.versions for problem in registry.verify().problems]) == (
        1,
        [["m@1"]],
    )
    registry.unalias("m", "prod")
    assert registry.verify().ok
