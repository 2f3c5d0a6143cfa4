"""A write through a shared mapping need not move a file's times."""

import asyncio
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from ingest.storage.stamps import opened
from ingest.storage.writers import has_writer
from tests.support.mappings import anywhere, in_memory, mapped  # noqa: F401
from tests.support.registries import refused
from tests.support.running import add_model, custom_model, pids_in, run_program, until

pytestmark = pytest.mark.asyncio(loop_scope="module")


def stored(pipeline, result, path="m.onnx.data"):
    return pipeline.registry.open(f"{result.name}@{result.version}").files[path].read_bytes()


@pytest.mark.parametrize("bundle", [False, True])
async def test_a_second_write_to_a_dirty_page_is_seen(pipeline, anywhere, bundle):  # noqa: F811
    model, name = add_model(anywhere / "m.onnx", external=True), f"{anywhere.name}-dirty"
    source, weights = anywhere if bundle else model, np.memmap(f"{model}.data", np.float32)
    weights[0] = 1
    first = await pipeline.add(source, name, bundle=bundle)
    weights[0] = 2
    del weights
    second = await pipeline.add(source, name, bundle=bundle)
    assert [np.frombuffer(stored(pipeline, each), np.float32)[0] for each in (first, second)] == [1, 2]


async def test_a_mapping_that_is_made_after_the_add_is_seen(pipeline, anywhere):  # noqa: F811
    model, name = add_model(anywhere / "m.onnx", external=True), f"{anywhere.name}-later"
    await pipeline.add(model, name)
    with mapped(data := anywhere / "m.onnx.data") as content:
        content[0] ^= 1  # on tmpfs the read makes the page writable, so the write goes unnoticed
    assert stored(pipeline, await pipeline.add(model, name)) == data.read_bytes()


async def test_a_write_during_the_read_fails_the_model(pipeline, anywhere):  # noqa: F811
    slow = onnx.load(custom_model(anywhere / "m.onnx", "Misbehave", how="wait", mark=f"{anywhere}/mark"))
    slow.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1024, np.float32), "w"))
    onnx.save(slow, anywhere / "m.onnx", save_as_external_data=True, location="data")
    with mapped(anywhere / "data") as content:
        content[0] = 1
        adding = asyncio.create_task(pipeline.add(anywhere / "m.onnx", "torn"))
        await until(lambda: pids_in(anywhere / "mark"))
        content[0] = 2
    (anywhere / "mark.go").touch()
    with refused("source-changed", "data changed while it was being read"):
        await adding


async def test_a_file_that_was_written_just_now_gets_a_receipt(pipeline, tmp_path):
    await pipeline.add(model := add_model(tmp_path / "fresh.onnx", external=True))
    assert (await pipeline.add(model)).skipped


ADD_TWICE = """
import os, sys
from pathlib import Path
from tests.support.mappings import mapped
from tests.support.running import CLI, add_model, run_program

model = add_model(Path(sys.argv[1], "m.onnx"), external=True)
with mapped(f"{model}.data") as content:
    if sys.argv[2:]:  # a command that takes the right to ask about others' files away
        os.chown(f"{model}.data", 65534, 65534)
    for value in (1, 2):
        content[0] = value
        print(run_program([*sys.argv[2:], *CLI, "add", model], ".").stdout, end="")
"""
OVERLAY = 'mkdir l u w m && mount -t overlay none -o lowerdir=l,upperdir=u,workdir=w m && exec "$@"'


async def test_on_an_overlay_which_overlooks_the_mapping(tmp_path):
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", OVERLAY, "sh"]
    (trial := tmp_path / "trial").mkdir()
    if not shutil.which("unshare") or run_program([*mounted, "true"], trial).returncode:
        pytest.skip("needs overlayfs in a user namespace")
    ran = run_program([*mounted, sys.executable, "-c", ADD_TWICE, "m"], tmp_path)
    assert ran.stdout == "published  m@1\npublished  m@2\n", ran.stderr


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
async def test_with_another_users_file_whose_writers_are_not_told(tmp_path):
    ran = run_program([sys.executable, "-c", ADD_TWICE, ".", "setpriv", "--bounding-set=-lease"], tmp_path)
    assert ran.stdout == "published  m@1\npublished  m@2\n", ran.stderr


async def test_a_writer_that_comes_during_the_question_harms_nobody(tmp_path):
    (file := tmp_path / "file").touch()
    reopening = "import sys\nfor _ in range(50_000): open(sys.argv[1], 'ab').close()"
    answers = set()
    with subprocess.Popen([sys.executable, "-c", reopening, file]) as writer, opened(file) as descriptor:
        while writer.poll() is None:
            answers.add(has_writer(descriptor))
    assert writer.returncode == 0 and True in answers
