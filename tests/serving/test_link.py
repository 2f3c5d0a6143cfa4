"""`onnx-ingest follow`, and the link that it keeps."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import kubernetes_validate
import onnx
import pytest
import yaml

from tests.support import faults
from tests.support.models import model
from tests.support.registries import add, chunk_file, flip, layers, refused, save, tree
from tests.support.running import CLI, PATIENCE, ROOT, environment, run_cli, wait_until
from tests.support.serving import TOKEN
from workers.follow.link import Link

pytestmark = pytest.mark.slow


@contextmanager
def running(*arguments, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*CLI, *map(str, arguments)], env=environment(**variables), **pipes) as process:
        process.row = lambda: json.loads(process.stdout.readline() or process.stderr.read())
        try:
            yield process
        finally:
            process.kill()


def following(registry, link, *flags):
    return running("follow", "m@prod", link, "--json", "--interval=0.02", "--registry", registry.url, *flags)


def promote(registry, source):
    return registry.alias(add(registry, source).manifest.ref, "prod")


def folders_of(link):
    return {path.resolve() for path in link.parent.glob(f".{link.name}.versions/*/{link.name}")}


def test_it_switches_keeps_the_previous_folder_and_resumes(registry, tmp_path):
    link, folders = tmp_path / "models/m", []
    add(registry, layers(0))
    with following(registry, link, "--original") as process:
        for seed in (1, 2, 3):
            made = promote(
                registry, source := save(layers(seed), tmp_path / f"{seed}/model.onnx", "data/w.bin")
            )
            version = {"name": "m", "version": made.version, "digest": made.digest}
            assert process.row() == version | {"path": str(link), "status": "switched"}
            folders.append(link.resolve())
            assert (tree(link), folders_of(link)) == (tree(source.parent), set(folders[-2:]))
        registry.rollback("m", "prod")
        assert (process.row()["version"], link.resolve()) == (3, folders[1])
        assert "name-conflict" in run_cli(tmp_path, "follow", "m@prod", link).stderr
        process.terminate()
        assert process.wait(PATIENCE) == 0
    (folders[2] / "data/w.bin").write_bytes(b"changed")
    with following(registry, link, "--original") as process:
        assert (process.row()["status"], folders_of(link)) == ("unchanged", set(folders[1:]))
        registry.rollback("m", "prod")
        assert (process.row()["version"], tree(link)) == (4, tree(tmp_path / "3"))
    with following(registry, link, "--layout", "triton") as process:
        assert process.row()["status"] == "switched"
    link = (tmp_path / "models").rename(tmp_path / "mounted") / "m"
    assert (link / "4/model.onnx").is_file()
    assert 'name: "m"' in (link / "config.pbtxt").read_text()


def test_a_bad_version_leaves_the_link_and_a_repaired_one_gets_it(registry, tmp_path):
    link = tmp_path / "m"
    promote(registry, layers(1))
    (tmp_path / "operators").write_text("MatMul")
    with following(registry, link, "--operators", tmp_path / "operators") as process:
        process.row()
        good = link.resolve()
        promote(registry, model("g (float[2] x) => (float[2] y) { y = Sin(x) }"))
        assert "cannot switch to m@2" in process.stderr.readline()
        add(registry, proto := layers(3, side=600))
        flip(chunk_file(registry, "m@3"), 9)
        registry.alias("m@3", "prod")
        assert "[damaged]" in process.stderr.readline()
        assert link.resolve() == good
        add(registry, proto)
        assert process.row()["version"] == 3
    assert onnx.load(link / "model.onnx").graph.initializer[0].raw_data == proto.graph.initializer[0].raw_data
    assert folders_of(link) == {good, link.resolve()}


def test_a_rollback_does_not_wait_for_the_download_that_it_undoes(in_bucket, proxy, tmp_path):
    promote(in_bucket, layers(1, side=600))
    add(in_bucket, layers(2, side=600))
    with following(in_bucket, link := tmp_path / "m", "--original") as process:
        assert process.row()["version"] == 1
        with proxy.hanging(lambda method, key: "/c." in key) as held:
            in_bucket.alias("m@2", "prod")
            wait_until(lambda: held)
            in_bucket.rollback("m", "prod")
            assert process.row().items() >= {"version": 1, "status": "unchanged"}.items()
    assert folders_of(link) == {link.resolve()}


def write_files(number, folder):
    for name in "ab":
        (folder / name).write_text(str(number))


def switch(path, number):
    with (link := Link(str(path))).held():
        return link.switch(str(number), str(number), partial(write_files, number))


def switch_until_killed(step, path, number):
    steps = itertools.count()

    def hook(event, arguments):
        if (event == "os.symlink" or faults.changes_a_file(event, arguments)) and next(steps) == step:
            faults.kill()

    sys.addaudithook(hook)
    switch(path, number)


@pytest.mark.parametrize("wanted", [3, 1], ids=["promotion", "rollback"])
def test_a_kill_at_any_step_leaves_a_whole_folder_and_the_next_run_ends_the_switch(tmp_path, wanted):
    for step in itertools.count():
        link = tmp_path / str(step) / "m"
        assert switch(link, 1) and switch(link, 2)
        if not (child := os.fork()):
            try:
                switch_until_killed(step, link, wanted)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        assert tree(link) in [{"a": digit, "b": digit} for digit in (b"2", b"%d" % wanted)]
        switch(link, wanted)
        assert (link / "a").read_text() == str(wanted)
        assert sorted((folder / "b").read_text() for folder in folders_of(link)) == sorted(["2", str(wanted)])
        assert (
            len(os.listdir(link.parent / ".m.versions")) == 4
        )  # with the lock, and the link to the previous
        if not status:
            break
    assert step > 4


def test_only_a_link_is_replaced_and_never_what_it_led_to(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/file").touch()
    for path in (tmp_path / "own", tmp_path / "own/file", "", ".", tmp_path / "none/.."):
        with refused("invalid-option", "cannot be made a symbolic link"):
            Link(str(path))
    (link := tmp_path / "m").symlink_to("own")
    for number in range(3):
        switch(link, number)
    assert ((link / "a").read_text(), tree(tmp_path / "own")) == ("2", {"file": b""})


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["m@", "--original"], 2),
        (["m", "--original", "--opset=13"], 2),
        (["m", "--layout=numpy", "--standard"], 2),
        (["m", "--interval=0"], 2),
        (["typo"], 1),
    ],
)
def test_a_wrong_call_ends_at_once(registry, tmp_path, words, status):
    add(registry, layers(1))
    assert run_cli(tmp_path, "follow", words[0], "link", *words[1:]).returncode == status
    assert not os.path.lexists(tmp_path / "link")


def test_the_sidecar_follows_a_bundle_through_a_service(served, tmp_path):
    def local(text):
        return text.replace("/models", f"{tmp_path}/models").replace("/cache", f"{tmp_path}/cache")

    deployment = yaml.safe_load((ROOT / "docker/sidecar.yaml").read_text())
    kubernetes_validate.validate(deployment, "1.33", strict=True)
    [sidecar] = deployment["spec"]["template"]["spec"]["initContainers"]
    variables = {each["name"]: local(each.get("value", TOKEN)) for each in sidecar["env"]}
    save(layers(1), tmp_path / "ranker/model.onnx")
    (tmp_path / "ranker/tokenizer.json").write_text("{}")
    run_cli(
        tmp_path,
        "add",
        "ranker",
        "--bundle",
        "--name=team/ranker",
        "--alias=prod",
        "--registry",
        served.registry,
    )
    with running(*map(local, sidecar["args"]), **variables | {"ONNX_INGEST_REGISTRY": served.url}) as process:
        assert process.row()["status"] == "switched"
    assert subprocess.call([*map(local, sidecar["startupProbe"]["exec"]["command"])]) == 0
    assert tree(tmp_path / "models/ranker") == tree(tmp_path / "ranker")


def test_a_changed_or_deleted_folder_is_made_anew_and_the_previous_one_stays(tmp_path):
    with (link := Link(str(tmp_path / "m"))).held():
        for number in (1, 2, 2):
            assert link.switch(str(number), str(number), partial(write_files, number))
            (link.path / "a").write_text("changed")
        assert sorted((folder / "b").read_text() for folder in folders_of(link.path)) == ["1", "2", "2"]
        shutil.rmtree(tmp_path / ".m.versions")
        assert link.switch("2", "2", partial(write_files, 2))
        assert tree(link.path) == {"a": b"2", "b": b"2"}
        with refused("name-conflict"):
            switch(link.path, 3)


def test_a_switch_outlasts_a_registry_that_is_gone_for_a_while(registry, tmp_path):
    add(registry, proto := layers(1, side=600))
    registry.alias("m", "prod")
    flip(chunk_file(registry, "m"), 9)
    with following(registry, tmp_path / "m", "--original") as process:
        assert "[damaged]" in process.stderr.readline()
        registry.path.rename(tmp_path / "away")
        registry.path.mkdir()
        assert any("cannot switch" in line and "[unknown-model]" in line for line in process.stderr)
        (tmp_path / "away").rename(registry.path)
        add(registry, proto)
        assert process.row()["status"] == "switched"
