import os

import pytest

from ingest.sources.bundles import bundle_entries
from ingest.sources.entries import expand
from ingest.sources.runs import entries_of
from ingest.sources.selection import Selection

MAIN, OTHER = "a1" * 20, "b2" * 20
HUB = "models--org--repo"


def make(root, paths):
    for path in paths:
        path, _, target = path.partition(" -> ")
        path, _, text = path.partition(" = ")
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).symlink_to(target) if target else (root / path).write_text(text)


def found(root, *, prefix="", **patterns):
    choice = Selection(**patterns), root / "registry", pytest.fail
    entries = entries_of([root], lambda source: expand(source, *choice), None, prefix)
    return [(e.name, e.content.code) if isinstance(e.content, Exception) else e.name for e in entries]


LAYOUTS = {
    "any depth, case and script": (
        ["a.onnx", "B.ONNX", "x y/模型.v2.onnx", "x y/z/a@1.onnx", "a.onnx.data", "notes.txt"],
        ["B", "a", "x y/模型.v2", "x y/z/a_1"],
    ),
    "hidden and temporary": (
        ["a.onnx", ".b.onnx", ".git/c.onnx", "~$d.onnx", "e.onnx.part", "f.onnx~", "g.tmp.onnx", ".onnx"],
        ["a"],
    ),
    "the registry": (["a.onnx", "registry/staging/job/model.onnx"], ["a"]),
    "loops": (["z/a.onnx", "z/up -> ..", "z/out -> ../..", "alias -> z", "self -> self"], ["z/a"]),
    "links": (["../shelf/a.onnx", "shelf -> ../shelf", "b.onnx -> shelf/a.onnx"], ["b", "shelf/a"]),
    "broken links": (["a.onnx -> gone", "b.onnx -> b.onnx"], [("a", "not-found"), ("b", "unreadable")]),
    "one name twice": (["a@b.onnx", "a_b.onnx"], ["a_b", ("a_b", "name-conflict")]),
    "no valid name": (["a\x1b.onnx"], [("a\x1b", "invalid-name")]),
    "nothing": (["notes.txt"], [("", "not-found")]),
    "hub cache": (
        [
            f"hub/{HUB}/refs/main = {MAIN}",
            f"hub/{HUB}/blobs/1",
            f"hub/{HUB}/snapshots/{MAIN}/onnx/model.onnx -> ../../../blobs/1",
            f"hub/{HUB}/snapshots/{OTHER}/onnx/model.onnx -> ../../../blobs/1",
            f"hub/models--solo/snapshots/{OTHER}/model.onnx",
        ],
        ["org/repo/onnx/model", f"org/repo/{OTHER[:12]}/onnx/model", "solo/model"],
    ),
    "triton": (
        ["a/config.pbtxt", "a/1/model.onnx", "a/2/model.onnx/model.onnx", "not-triton/1/model.onnx"],
        ["a/1", "a/2", "not-triton/1/model"],
    ),
    "one triton model": (["config.pbtxt", "3/model.onnx"], ["root/3"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_models_are_found_and_named(tmp_path, layout):
    paths, expected = LAYOUTS[layout]
    (tmp_path / "root").mkdir()
    make(tmp_path / "root", paths)
    assert found(tmp_path / "root") == expected


def test_a_cached_repository_can_be_given_itself(tmp_path):
    make(tmp_path, [f"{HUB}/snapshots/{MAIN}/model.onnx"])
    assert found(tmp_path / HUB) == ["org/repo/model"]
    assert found(tmp_path / HUB / "snapshots" / MAIN) == ["model"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"include": ("*_q8.onnx",)}, ["a_q8", "text/old/c_q8"]),
        ({"include": ("a.onnx",)}, ["a", "text/a"]),
        ({"include": ("/a.onnx",)}, ["a"]),
        ({"include": ("**/a.onnx",)}, ["a", "text/a"]),
        ({"include": ("text/*",), "exclude": ("old",)}, ["text/a"]),
        ({"exclude": ("text/", "*q8*")}, ["a"]),
        ({"include": ("none",)}, [("", "not-found")]),
        ({"include": ("/a.onnx",), "prefix": "org/"}, ["org/a"]),
    ],
)
def test_patterns_select(tmp_path, settings, expected):
    make(tmp_path, ["a.onnx", "a_q8.onnx", "text/a.onnx", "text/old/c_q8.onnx"])
    assert found(tmp_path, **settings) == expected


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
def test_a_closed_folder_is_a_failure_of_its_own(tmp_path):
    make(tmp_path, ["closed/a.onnx", "open/b.onnx"])
    (tmp_path / "closed").chmod(0)
    try:
        assert found(tmp_path) == [("closed", "unreadable"), "open/b"]
    finally:
        (tmp_path / "closed").chmod(0o700)


def bundles(root, name=None, **patterns):
    """The files of each bundle or its error's code, and the files that are left out."""
    choice = (selection := Selection(**patterns)), root / "registry", pytest.fail
    entries = [*entries_of([root], lambda source: bundle_entries(source, *choice, whole=bool(name)), name)]
    held = {e.name: getattr(e.content, "code", None) or " ".join(sorted(e.content.files)) for e in entries}
    left_out = [*selection.left_out.files(), *(file for entry in entries for file in entry.left_out)]
    return held, sorted(file.removeprefix(f"{root}/") for file in left_out)


BUNDLES = {
    "one folder": (["a.onnx", "b.ONNX", "deep/v", "t.json"], {"root": "a.onnx b.ONNX deep/v t.json"}),
    "graphs in onnx/": (["onnx/a.onnx", "t.json"], {"root": "onnx/a.onnx t.json"}),
    "variants in onnx/": (
        ["a.onnx", "onnx/b.onnx", "onnx/t.json"],
        {"root": "a.onnx onnx/b.onnx onnx/t.json"},
    ),
    "bare variants below a config": (
        ["a.onnx", "config.json", "int8/a.onnx", "int8/a.onnx_data"],
        {"root": "a.onnx config.json int8/a.onnx int8/a.onnx_data"},
    ),
    "a loose model in a zoo": (["loose.onnx", "a/m.onnx", "b/m.onnx"], {"root": "invalid-option"}),
    "a loose model with its config": (
        ["loose.onnx", "config.json", "a/onnx/m.onnx", "a/t.json"],
        {"root": "invalid-option"},
    ),
    "a loose model further down": (
        ["text/onnx/loose.onnx", "text/a/m.onnx", "b/m.onnx"],
        {"text": "invalid-option", "b": "m.onnx"},
    ),
    "a zoo": (["o/a@1/m.onnx", "o/a@1/t", "onnx/b/m.onnx"], {"o/a_1": "m.onnx t", "onnx/b": "m.onnx"}),
    "a folder that two share": (
        ["a/m.onnx", "a/words/v", "b/m.onnx", "b/words -> ../a/words", "b/loop -> .", "b/up -> .."],
        {"a": "m.onnx words/v", "b": "m.onnx words/v"},
    ),
    "hub cache": (
        [*LAYOUTS["hub cache"][0], f"hub/{HUB}/snapshots/{MAIN}/t.json -> ../../blobs/1"],
        {
            "org/repo": "onnx/model.onnx t.json",
            f"org/repo/{OTHER[:12]}": "onnx/model.onnx",
            "solo": "model.onnx",
        },
    ),
    "a name that is not UTF-8": (["a/m.onnx", "a/\udcff", "b/m.onnx"], {"a": "invalid-name", "b": "m.onnx"}),
    "nothing": (["t.json"], {"": "not-found"}),
}


@pytest.mark.parametrize("layout", BUNDLES)
def test_bundles_are_found_and_named(tmp_path, layout):
    paths, expected = BUNDLES[layout]
    make(tmp_path / "root", paths)
    assert bundles(tmp_path / "root") == (expected, [])


def test_hidden_and_temporary_files_are_left_out(tmp_path):
    skipped = [".DS_Store", "e.json~", "f.bin.part", "g.tmp.onnx", "~$d"]
    make(tmp_path / "root", ["a.onnx", ".git/x", ".git/y", "registry/x", *skipped])
    assert bundles(tmp_path / "root") == ({"root": "a.onnx"}, sorted([".git/", *skipped]))


def test_each_remedy_for_a_loose_model_works(tmp_path):
    make(tmp_path, ["loose.onnx", "a/m.onnx"])
    [entry] = bundle_entries(tmp_path, Selection(), tmp_path / "registry", pytest.fail, whole=False)
    assert "both loose.onnx and a/m.onnx" in entry.content.message
    assert bundles(tmp_path, "all") == ({"all": "a/m.onnx loose.onnx"}, [])
    assert bundles(tmp_path, exclude="/loose.onnx") == ({"a": "m.onnx"}, [])
    os.renames(tmp_path / "loose.onnx", tmp_path / "b/loose.onnx")
    assert bundles(tmp_path) == ({"a": "m.onnx", "b": "loose.onnx"}, [])


def test_a_name_makes_the_source_one_bundle(tmp_path):
    make(tmp_path, ["unet/m.onnx", "vae/m.onnx", "index.json", "words/v"])
    assert bundles(tmp_path) == ({"unet": "m.onnx", "vae": "m.onnx"}, ["index.json", "words/v"])
    assert bundles(tmp_path, "all") == ({"all": "index.json unet/m.onnx vae/m.onnx words/v"}, [])


def test_patterns_choose_among_a_bundles_files(tmp_path):
    make(tmp_path, ["stray.onnx", "m/a.onnx", "m/b.onnx", "m/t.json", "m/w.bin"])
    assert bundles(tmp_path, exclude=["/stray.onnx", "*.bin"]) == ({"m": "a.onnx b.onnx t.json"}, [])
    assert bundles(tmp_path, include=["m/a.onnx", "*.json"]) == ({"m": "a.onnx t.json"}, [])


def test_a_snapshot_is_named_as_its_repository(tmp_path):
    make(tmp_path, [f"{HUB}/snapshots/{MAIN}/model.onnx"])
    assert bundles(tmp_path / HUB / "snapshots" / MAIN) == ({"org/repo": "model.onnx"}, [])


def test_a_file_is_no_bundle(tmp_path):
    make(tmp_path, ["a.onnx"])
    assert bundles(tmp_path / "a.onnx") == ({"": "invalid-option"}, [])
