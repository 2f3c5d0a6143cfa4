"""Whatever is offered with a model and not stored is reported."""

import pytest

from tests.support.bundles import contents, make_bundle
from tests.support.registries import layers, save
from tests.support.running import add_model, rows_of, run_cli

pytestmark = pytest.mark.asyncio(loop_scope="module")


def litter(folder):
    for path in (".env", ".git/a", ".git/b", "docs/notes.tmp", "half.part.onnx"):
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text("x")
    return folder


LITTER = "left out 4 hidden or temporary files (.env, .git/, docs/notes.tmp, half.part.onnx)"


def told(result):
    return [warning.message.rpartition(": ")[0] for warning in result.warnings if warning.code == "left-out"]


async def test_a_bundles_result_tells_also_when_it_is_not_read_again(pipeline, tmp_path):
    files = contents(folder := make_bundle(tmp_path / "littered"))
    assert told(await pipeline.add(folder, bundle=True)) == []
    litter(folder)
    skipped, read = [await pipeline.add(folder, bundle=True, force=force) for force in (False, True)]
    assert (skipped.skipped, told(skipped), told(read)) == (True, [LITTER], [LITTER])
    model = pipeline.registry.open("littered")
    assert (model.files.keys(), model.manifest.warnings) == (files.keys(), [])


async def test_a_temporary_copy_is_told_of_without_its_place(pipeline, tmp_path):
    folder = litter(make_bundle(tmp_path))
    assert told(await pipeline.add(folder, "copy", bundle=True, origin="upload")) == [LITTER]
    assert told(await pipeline.add(folder / "encoder.onnx", "lone-copy", origin="upload")) == []


async def test_a_lone_models_result_tells(pipeline, tmp_path):
    model = add_model(tmp_path / "onnx/lone.onnx", external=True)
    for name in ("tokenizer.json", "README"):
        (tmp_path / name).touch()
    assert told(await pipeline.add(model)) == ["left out 1 file beside the models (tokenizer.json)"]
    assert told(await pipeline.add(tmp_path)) == [
        "left out 2 files beside the models (README, tokenizer.json)"
    ]


@pytest.mark.parametrize("bundle", [False, True])
async def test_a_hidden_data_file_is_stored_and_so_not_told_of(pipeline, tmp_path, bundle):
    save(layers(1), tmp_path / "m.onnx", ".weights")
    for is_skipped in (False, True):
        result = await pipeline.add(tmp_path, f"hidden-{bundle}", bundle=bundle)
        assert (result.skipped, told(result)) == (is_skipped, [])


@pytest.mark.parametrize("bundle", [False, True])
async def test_a_run_lists_all_but_what_the_patterns_exclude(pipeline, tmp_path, bundle):
    litter(add_model(tmp_path / "a/m.onnx").parent)
    add_model(tmp_path / ".old/m.onnx")
    add_model(tmp_path / "b/m.tmp.onnx")
    async with pipeline.add_many(tmp_path, bundle=bundle, exclude=[".git", "docs"]) as results:
        assert [result.error async for result in results] == [None]
    expected = ".old/", "a/.env", "a/half.part.onnx", "b/m.tmp.onnx"
    assert results.left_out == [f"{tmp_path}/{path}" for path in expected]


async def test_a_data_file_is_listed_if_no_model_names_it(pipeline, tmp_path):
    for name in ("whole", "cut", "replaced", "deleted"):
        add_model(tmp_path / f"{name}.onnx", external=True)
    (tmp_path / "cut.onnx").write_bytes(b"")
    add_model(tmp_path / "replaced.onnx")
    (tmp_path / "deleted.onnx").unlink()
    async with pipeline.add_many(tmp_path) as results:
        assert [result.name async for result in results if result.error] == ["cut"]
    assert results.left_out == [f"{tmp_path}/{name}.onnx.data" for name in ("deleted", "replaced")]


@pytest.mark.parametrize("bundle", [False, True])
async def test_a_folder_with_many_names_is_looked_at_once(pipeline, tmp_path, bundle):
    add_model(tmp_path / "bert/v3/m.onnx", external=True)
    (tmp_path / "bert/latest").symlink_to("v3")
    for number in range(40):
        (tmp_path / f"runs/{number}").mkdir(parents=True)
        for link in "ab" if number else "":
            (tmp_path / f"runs/{number}/{link}").symlink_to(f"../{number - 1}")
    (tmp_path / "runs/0/notes").touch()
    async with pipeline.add_many(tmp_path, bundle=bundle) as results:
        assert [result.error async for result in results] == [None]
    assert results.left_out == [f"{tmp_path}/runs/0/notes"]


async def test_the_warning_is_bounded_and_plain_text(pipeline, tmp_path):
    add_model(tmp_path / "m.onnx")
    for name in (".\x1b[2J\udcff", *(f"{number}.tmp" for number in range(500))):
        (tmp_path / name).touch()
    [message] = told(await pipeline.add(tmp_path, "many", bundle=True))
    assert message.startswith(r"left out 501 hidden or temporary files (.\x1b[2J\udcff, 0.tmp")
    assert len(message) < 200 and message.isprintable()


async def test_the_command_tells_once_and_in_its_row(tmp_path):
    litter(make_bundle(tmp_path / "m"))
    assert run_cli(tmp_path, "add", "m", "--bundle").stderr.count(".env") == 1
    ran = run_cli(tmp_path, "add", "m", "--bundle", "--json")
    [[warning]] = (row["warnings"] for row in rows_of(ran.stdout))
    assert warning["code"] == "left-out" and warning["message"].startswith(LITTER)
    assert "left out 4 hidden or temporary files" in ran.stderr
