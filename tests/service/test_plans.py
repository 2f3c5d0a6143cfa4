"""How `POST /v1/plan` groups chosen files. A file is written `path` or `path>location>location`."""

import msgspec
import pytest

from ingest.sources.bundles import bundle_entries
from ingest.sources.entries import expand
from ingest.sources.selection import Selection
from tests.support.serving import refusal
from workers.service.schema import ChosenFile, ChosenFiles
from workers.service.upload_groups import group_files


def chosen(*steps, mode="models"):
    files = [(step, *file.split(">")) for step, text in enumerate(steps) for file in text.split()]
    return ChosenFiles([ChosenFile(path, 1, step, locations=named) for step, path, *named in files], mode)


def names(*steps, **more):
    return [upload.name for upload in group_files(chosen(*steps, **more)).uploads]


def data_of(upload):
    """The indices of its data files, and then its troubles."""
    troubles = [kind for kind in ("missing", "ambiguous", "outside") if getattr(upload, kind)]
    return [*(index for index in upload.members.values() if index != upload.file), *troubles]


@pytest.mark.parametrize(
    ("steps", "found"),
    [
        (["a.onnx>w b.onnx>./w w"], [[2], [2]]),
        (["x/a.onnx>w x/w y/a.onnx>w y/w"], [[1], [3]]),
        (["a.onnx>w w", "b.onnx>w w"], [[1], [3]]),
        (["a.onnx>sub/w w", "b.onnx>sub/w w"], [[1], [3]]),
        (["w", "a.onnx>sub/w"], [[0]]),
        (["x/a.onnx>w x/b.onnx>w", "w"], [[2], [2]]),
        (["a.onnx>w b.onnx>w", "w"], [["ambiguous"], ["ambiguous"]]),
        (["a.onnx>w b.onnx>w w", "w"], [["ambiguous"], ["ambiguous"]]),
        (["a.onnx>sub/w b.onnx>sub/w w"], [["ambiguous"], ["ambiguous"]]),
        (["a.onnx>w a.onnx>w w"], [["ambiguous"], ["ambiguous"]]),
        (["a.onnx>w b.onnx>w w", "c.onnx>w w"], [[2], [2], [4]]),
        (["a.onnx>sub/w w", "sub/w"], [[2]]),
        (["a.onnx>w w", "b.onnx>w", "w"], [[1], [3]]),
        (["x/a.onnx>.w x/.w"], [[1]]),
        (["a.onnx>w w", "b.onnx>w"], [[1], ["missing"]]),
        (["x/a.onnx>w x/w", "x/a.onnx>w"], [[1], ["missing"]]),
        (["x/a.onnx>w y/w"], [["missing"]]),
        (["a.onnx>a.onnx>."], [["missing"]]),
        (["a.onnx>w", "w", "b.onnx>w", "w"], [["ambiguous"], ["ambiguous"]]),
        (["a.onnx>w", "b.onnx>w", "w"], [["ambiguous"], ["ambiguous"]]),
        (["a.onnx>w", "b.onnx>sub/w", "w"], [["ambiguous"], ["ambiguous"]]),
        (["x/a.onnx>w y/b.onnx>w", "w"], [["ambiguous"], ["ambiguous"]]),
        (["a.onnx>w", "w", "w"], [["ambiguous"]]),
        (["a.onnx>w w w"], [["ambiguous"]]),
        (["a.onnx>x/w>y/w w"], [["ambiguous"]]),
        (["x/a.onnx>../w w", "b.onnx>/w"], [["outside"], ["outside"]]),
    ],
)
def test_a_data_file_is_found_and_never_guessed(steps, found):
    assert [data_of(upload) for upload in group_files(chosen(*steps)).uploads] == found


def test_a_bundle_takes_data_files_by_the_same_rules():
    steps = "x/onnx/a.onnx>w x/t.json", "w", "y/b.onnx y/t.json y/t.json"
    first, second = group_files(chosen(*steps, mode="bundles")).uploads
    assert (first.members, first.nbytes) == ({"onnx/a.onnx": 0, "t.json": 1, "onnx/w": 2}, 3)
    assert second.ambiguous == ["t.json"]


def test_a_bundle_has_no_member_that_its_job_would_skip():
    groups = group_files(chosen("a.onnx .git/HEAD docs/a.md", mode="bundles"))
    assert (groups.uploads[0].members, groups.left_out[0].file) == ({"a.onnx": 0, "docs/a.md": 2}, 1)


TREE = """
    zoo/a@1.onnx.txt zoo/bert/onnx/q8.ONNX zoo/bert/vocab.txt zoo/bert/.git/x.onnx zoo/bert/half.part.onnx
    zoo/t5@2/enc.onnx zoo/t5@2/inner/dec.onnx zoo/t5@2/~lock zoo/t5@2/x.crdownload zoo/t5@2/config.json
    repo/net/config.pbtxt repo/net/3/model.onnx repo/plain/3/model.onnx onnx/m.onnx
    hub/models--org--mini/snapshots/0123456789abcdef/onnx/model.onnx
"""


def test_the_groups_are_those_of_add(tmp_path):
    for path in TREE.split():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    avoid = tmp_path / "registry"
    assert sorted(names(TREE)) == sorted(each.name for each in expand(tmp_path, Selection(), avoid, None))

    (tmp_path / "onnx/m.onnx").unlink()  # it would make `tmp_path` itself the one bundle
    bundles = group_files(chosen(TREE.replace("onnx/m.onnx", ""), mode="bundles")).uploads
    added = bundle_entries(tmp_path, Selection(), avoid, None, whole=False)
    assert {each.name: set(each.members) for each in bundles} == {
        each.name: set(each.content.files) for each in added
    }


@pytest.mark.parametrize(
    ("files", "mode", "expected", "modes"),
    [
        (".a.onnx", "models", [".a"], ["models"]),
        (".cache/a.onnx.gz", "models", [".cache/a"], ["models"]),
        ("p.tar.gz q.TGZ", "models", ["p", "q"], ["models", "bundles"]),
        ("onnx/a.onnx", "bundles", ["onnx"], ["models", "bundles"]),
        ("a.onnx sub/a_q8.onnx config.json", "bundles", ["a"], ["models", "bundles"]),
        ("loose.onnx a/m.onnx b/m.onnx vocab.txt", "bundles", [], ["models", "bundles", "whole"]),
        ("a.onnx sub/b.onnx t.json", "bundles", [], ["models", "bundles", "whole"]),
        ("z/loose.onnx z/a/m.onnx z/b/m.onnx", "bundles", [], ["models", "bundles", "whole"]),
        ("z/loose.onnx z/a/m.onnx z/b/m.onnx", "whole", ["z"], ["models", "bundles", "whole"]),
        ("z/a/m.onnx z/b/m.onnx z/c.tar", "bundles", ["z/a", "z/b", "z/c"], ["models", "bundles", "whole"]),
        ("z/a/m.onnx z/b/m.onnx z/c.tar", "whole", ["z"], ["models", "bundles", "whole"]),
    ],
)
def test_names_and_the_modes_that_make_a_difference(files, mode, expected, modes):
    assert (names(files, mode=mode), group_files(chosen(files, mode=mode)).modes) == (expected, modes)


def test_each_file_that_is_left_out_has_its_reason():
    asked = chosen("x/a.onnx x/b.onnx x/.c.onnx x/notes v1.0/real")
    asked.files[1].unreadable = asked.files[4].is_model = True
    groups = group_files(asked)
    assert [upload.name for upload in groups.uploads] == ["x/a", "v1.0/real"]
    assert [(each.file, each.reason) for each in groups.left_out] == [
        (1, "the browser cannot read it"),
        (2, "hidden or temporary"),
        (3, "no ONNX model, and no model names it"),
    ]


def test_the_route_takes_many_files_and_has_limits(served):
    def post(asked):
        return served.post("/v1/plan", content=msgspec.json.encode(asked))

    many = " ".join(f"zoo/{number}/model.onnx>w zoo/{number}/w" for number in range(10_000))
    uploads = post(chosen(many, mode="bundles")).json()["uploads"]
    assert [each["members"] for each in uploads] == [
        {"model.onnx": index, "w": index + 1} for index in range(0, 20_000, 2)
    ]
    assert refusal(post(chosen("/etc/a.onnx"))) == (400, "invalid-request")
    assert refusal(post([{"name": "a"}] * 10_001)) == (400, "invalid-request")
    assert refusal(post(chosen("x" * 4000 + "/a.onnx" + ">w" * 20_000))) == (413, "limit-exceeded")
    assert refusal(post(chosen("a.onnx>" + "w" * (16 << 20)))) == (413, "limit-exceeded")
