import errno
import os
import shutil
from contextlib import ExitStack, asynccontextmanager

import anyio
import psutil
import pytest
import pytest_asyncio
import watchfiles

import ingest
from ingest import events
from tests.support.buckets import new_url, proxy, s3_server  # noqa: F401
from tests.support.bundles import contents, make_bundle
from tests.support.clouds import no_cloud_settings  # noqa: F401
from tests.support.mappings import anywhere, in_memory, mapped  # noqa: F401
from tests.support.registries import layers, save
from tests.support.running import PATIENCE, add_model, until
from workers.watch import WatchSettings, watch, watcher

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

NEVER = 3600


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pipeline(tmp_path_factory):
    async with ingest.Pipeline(tmp_path_factory.mktemp("registry"), jobs=2) as opened:
        yield opened


class Scene:
    """A watched folder, models to copy into it, and what the watcher has reported."""

    def __init__(self, pipeline, root):
        self.pipeline, self.root, self.folder = pipeline, root, root / "in"
        self.folder.mkdir()
        self.results, self.events = [], []
        self.on_event = self.events.append

    @asynccontextmanager
    async def watched(self, settle=0.05, poll=False, **choices):
        async def collect():
            async for result in running:
                self.results.append(result)

        settings = WatchSettings(settle=settle, poll=poll, interval=0.05 if poll else NEVER)
        choices |= {"prefix": self.root.name, "on_event": lambda event: self.on_event(event)}
        async with (
            watch(self.pipeline, self.folder, settings, **choices) as running,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(collect)
            yield
            running.stop()

    def model(self, seed, **settings):
        return add_model(self.root / f"made-{seed}/m.onnx", seed, **settings)

    def drop(self, source, relative):
        """Rename a copy into place."""
        (target := self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, self.root / "copy").replace(target)

    async def reports(self, count):
        await until(lambda: len(self.results) >= count)
        return [
            (r.name.removeprefix(f"{self.root.name}/"), r.error.code if r.error else r.version)
            for r in self.results
        ]

    async def digest_of(self, path):
        return (await self.pipeline.add(path, "reference")).digest


@pytest.fixture
def scene(pipeline, tmp_path):
    return Scene(pipeline, tmp_path)


@pytest.mark.parametrize("poll", [False, True], ids=["events", "polling"])
async def test_what_is_there_arrives_and_changes(scene, poll):
    old, new = scene.model(1, external=True), scene.model(2, external=True)
    shutil.copytree(old.parent, scene.folder / "first")
    async with scene.watched(poll=poll, exclude="drafts"):
        await scene.reports(1)
        for skipped in (".m.onnx", "m.tmp.onnx", "m.onnx.part", "drafts/m.onnx"):
            scene.drop(old, skipped)
        scene.drop(scene.model(3), "new/deep/b é.ONNX")
        await scene.reports(2)
        os.utime(f"{new}.data", (0, 0))
        scene.drop(f"{new}.data", "first/m.onnx.data")
        await scene.reports(3)
        shutil.rmtree(scene.folder / "first")
        scene.drop(scene.model(4), "new/deep/b é.ONNX")
        await scene.reports(4)
    assert await scene.reports(4) == [
        ("first/m", 1),
        ("new/deep/b é", 1),
        ("first/m", 2),
        ("new/deep/b é", 2),
    ]
    assert scene.pipeline.registry.open(scene.results[2].name).manifest.digest == await scene.digest_of(new)


@pytest.mark.parametrize("order", [("m.onnx", "m.onnx.data"), ("m.onnx.data", "m.onnx")], ids=str)
async def test_a_copy_that_stalls_is_waited_for(scene, order, monkeypatch):
    monkeypatch.setattr(watcher, "_PATIENCE", NEVER)
    model = scene.model(1, rows=10, external=True)
    async with scene.watched():
        for name in order:
            content = model.with_name(name).read_bytes()
            with open(scene.folder / name, "wb", buffering=0) as file:
                for part in (content[: len(content) // 2], content[len(content) // 2 :]):
                    await anyio.sleep(0.4)
                    file.write(part)
        await scene.reports(1)
    assert [result.digest for result in scene.results] == [await scene.digest_of(model)]


@pytest.mark.parametrize("sparse", [True, False], ids=["with holes, stalling", "with zeros, steadily"])
async def test_a_preallocated_data_file_is_waited_for(scene, sparse, monkeypatch):
    model = scene.model(1, rows=64, external=True)
    content = model.with_name("m.onnx.data").read_bytes()
    settle, pause, parts = (0.05, 0.5, 2) if sparse else (1.5, 0.06, 64)
    monkeypatch.setattr(watcher, "_PATIENCE", NEVER)
    scene.drop(model, "m.onnx")
    with open(data := scene.folder / "m.onnx.data", "wb", buffering=0) as file:
        file.truncate(len(content)) if sparse else file.write(bytes(len(content)))
        if sparse and os.lseek(file.fileno(), 0, os.SEEK_HOLE):
            pytest.skip("the file system shows no holes")
    async with scene.watched(settle):
        for start in range(0, len(content), step := len(content) // parts):
            await anyio.sleep(pause)
            with open(data, "r+b") as file:  # an open file would be waited for in any case
                os.pwrite(file.fileno(), content[start : start + step], start)
        await scene.reports(1)
    assert [result.digest for result in scene.results] == [await scene.digest_of(model)]


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data"])
async def test_work_is_discarded_if_a_file_changes_while_it_waits_for_a_worker(scene, name):
    shutil.copytree(scene.model(1, external=True).parent, scene.folder, dirs_exist_ok=True)
    versions = [scene.model(seed, external=True, input_name=f"x{seed}").with_name(name) for seed in (2, 3)]

    def overwrite(event):
        if versions and isinstance(event, events.Queued | events.Finished):
            (scene.folder / name).write_bytes(versions.pop().read_bytes())

    scene.on_event = overwrite
    async with scene.watched():
        await scene.reports(1)
    assert await scene.reports(1) == [("m", 1)]
    assert scene.results[0].digest == await scene.digest_of(scene.folder / "m.onnx")


@pytest.mark.parametrize(("cut", "code"), [(slice(0), "empty-file"), (slice(2000), "truncated")])
async def test_a_bad_file_is_reported_once_and_tried_again_when_it_changes(scene, cut, code):
    (scene.folder / "bad.onnx").write_bytes(scene.model(1).read_bytes()[cut])
    async with scene.watched(poll=True):
        await scene.reports(1)
        scene.drop(scene.model(2), "other.onnx")
        await scene.reports(2)
        scene.drop(scene.model(3), "bad.onnx")
        assert await scene.reports(3) == [("bad", code), ("other", 1), ("bad", 1)]


async def test_a_data_file_that_comes_after_the_report_is_seen(scene):
    scene.drop(model := scene.model(1, external=True), "m.onnx")
    async with scene.watched():
        await scene.reports(1)
        scene.drop(f"{model}.data", "m.onnx.data")
        assert await scene.reports(2) == [("m", "external-data-missing"), ("m", 1)]


async def test_a_passing_fault_is_reported_once_and_retried(scene):
    (obstacle := scene.pipeline.registry.path / "models" / scene.root.name).parent.mkdir(exist_ok=True)
    (obstacle := obstacle.with_name(f"{obstacle.name}%2fm")).touch()
    scene.drop(scene.model(1), "m.onnx")
    async with scene.watched():
        await until(lambda: sum(isinstance(event, events.Finished) for event in scene.events) >= 2)
        obstacle.unlink()
        assert await scene.reports(2) == [("m", "unwritable"), ("m", 1)]


@pytest.mark.parametrize(("answer", "code"), [(503, "unavailable"), (403, "access-denied")])
async def test_a_model_that_arrives_while_the_bucket_is_out_is_retried(proxy, tmp_path, answer, code):  # noqa: F811
    def refuse_until_reported(method, key):
        return answer if method == "GET" and not scene.results else None

    async with ingest.Pipeline(new_url(), jobs=1) as pipeline:
        scene = Scene(pipeline, tmp_path)
        scene.drop(scene.model(1), "m.onnx")
        proxy.before = refuse_until_reported
        async with scene.watched():
            assert await scene.reports(2) == [("m", code), ("m", 1)]


async def test_a_name_stays_with_its_first_file_until_that_is_gone(scene):
    scene.drop(scene.model(1), "a_b.onnx")
    async with scene.watched():
        await scene.reports(1)
        scene.drop(scene.model(2), "a@b.onnx")
        await scene.reports(2)
        (scene.folder / "a_b.onnx").unlink()
        assert await scene.reports(3) == [("a_b", 1), ("a_b", "name-conflict"), ("a_b", 2)]


async def test_a_folder_that_is_replaced_is_still_watched(scene):
    scene.drop(scene.model(1), "a.onnx")
    async with scene.watched():
        await scene.reports(1)
        shutil.rmtree(scene.folder)
        await scene.reports(2)
        scene.drop(scene.model(2), "b.onnx")
        assert await scene.reports(3) == [("a", 1), ("", "unreadable"), ("b", 1)]


async def test_without_change_events_it_polls(scene, monkeypatch, caplog):
    def exhausted(*_, ignore_permission_denied, **__):
        if ignore_permission_denied:  # watchfiles then keeps quiet about any failure to watch
            return []
        raise OSError(errno.ENOSPC, "OS file watch limit reached")

    monkeypatch.setattr(watchfiles, "watch", exhausted)
    async with watch(scene.pipeline, scene.folder, WatchSettings(settle=0), prefix="polled") as running:
        await until(lambda: "polling instead" in caplog.text)
        scene.drop(scene.model(1), "m.onnx")
        with anyio.fail_after(PATIENCE):
            assert (await anext(aiter(running))).status == "published"


async def test_a_scan_is_held_to_the_limits_and_delays_no_other_model(tmp_path):
    options = ingest.Options(limits=ingest.Limits(seconds=3))
    async with ingest.Pipeline(tmp_path / "registry", jobs=2, options=options) as limited:
        scene = Scene(limited, tmp_path)
        (scene.folder / "endless.onnx").write_bytes(b"\x08\x0a\x12\x00" * 10_000_000)
        scene.drop(scene.model(1), "good.onnx")
        async with scene.watched():
            assert await scene.reports(2) == [("good", 1), ("endless", "limit-exceeded")]


async def test_a_burst_is_published_once_each_and_leaves_no_descriptors(scene):
    content = scene.model(1).read_bytes()
    scene.drop(scene.model(2), "first.onnx")
    async with scene.watched(0.2):
        await scene.reports(1)
        descriptors = psutil.Process().num_fds()
        for index in range(1000):
            (folder := scene.folder / str(index % 50) / "deep").mkdir(parents=True, exist_ok=True)
            (folder / f"{index}.onnx").write_bytes(content)
        await scene.reports(1001)
        assert psutil.Process().num_fds() <= descriptors + 10
    reports = await scene.reports(1001)
    assert (len(reports), len(set(reports)), {version for _, version in reports}) == (1001, 1001, {1})


async def test_a_missing_folder_is_an_error(scene):
    with pytest.raises(ingest.IngestError, match="there is no folder"):
        async with watch(scene.pipeline, scene.folder / "none"):
            pass


async def test_a_bundle_is_published_once_all_of_it_is_still(scene):
    source = make_bundle(scene.root / "made")
    async with scene.watched(1.0, bundle=True, exclude="*.log"):
        for path in sorted(contents(source), key=lambda path: not path.endswith(".onnx")):
            scene.drop(source / path, f"org/m/{path}")
            await anyio.sleep(0.1)
        for size in range(15):  # as rsync writes a file
            (scene.folder / "org/m/.vocab.Xa3").write_bytes(b"v" * size)
            await anyio.sleep(0.1)
        (scene.folder / "org/m/.vocab.Xa3").rename(scene.folder / "org/m/vocab")
        await scene.reports(1)
        (scene.folder / "org/m/tokenizer.json").write_text("{}")
        with anyio.fail_after(PATIENCE):
            while len(scene.results) < 2:
                (scene.folder / "org/m/busy.log").write_text(str(anyio.current_time()))
                await anyio.sleep(0.1)
    assert await scene.reports(2) == [("org/m", 1), ("org/m", 2)]
    first, second = (scene.pipeline.registry.open(f"{scene.results[0].name}@{n}").files for n in (1, 2))
    assert first.keys() == second.keys() == {*contents(source), "vocab"}
    assert second["tokenizer.json"].read_bytes() == b"{}"


async def test_a_bad_bundle_is_tried_again_when_its_part_is_mended(scene):
    (make_bundle(scene.root / "m") / "encoder.onnx").write_text("<html>")
    (scene.root / "m").rename(scene.folder / "m")
    async with scene.watched(bundle=True):
        await scene.reports(1)
        scene.drop(scene.model(1), "m/encoder.onnx")
        assert await scene.reports(2) == [("m", "not-onnx"), ("m", 1)]


async def test_what_lone_models_leave_out_is_told(scene):
    scene.drop(scene.model(1), "m/m.onnx")
    (scene.folder / "m/tokenizer.json").touch()
    async with watch(scene.pipeline, scene.folder, WatchSettings(settle=0), prefix="told") as running:
        async for _ in running:
            running.stop()
    assert running.left_out == [f"{scene.folder}/m/tokenizer.json"]


def notices(caplog):
    return [record.getMessage().rpartition(": ")[0] for record in caplog.records if record.name == "workers"]


async def test_what_is_left_out_is_logged_once_while_it_runs(scene, caplog):
    save(layers(1), scene.folder / "m/m.onnx", "weights.bin")
    (scene.folder / "m/tokenizer.json").touch()
    async with scene.watched(poll=True):
        await until(lambda: notices(caplog))
        (scene.folder / "m/.env").touch()
        await until(lambda: notices(caplog)[1:])
        scene.drop(scene.model(2), "other.onnx")
        await scene.reports(2)
    assert notices(caplog) == [
        "left out 1 file beside the models (m/tokenizer.json)",
        "left out 1 hidden or temporary file (m/.env)",
    ]
    assert [warning.code for warning in scene.results[0].warnings] == ["left-out"]


async def test_what_bundles_leave_out_is_logged(scene, caplog):
    save(layers(1), scene.folder / "m/m.onnx", ".weights")
    for path in ("README", "m/tokenizer.json", "m/.env"):
        (scene.folder / path).touch()
    async with scene.watched(bundle=True):
        await until(lambda: notices(caplog)[1:])
    assert notices(caplog) == [
        "left out 1 file in no model's folder (README)",
        "left out 1 hidden or temporary file (m/.env)",
    ]
    assert "(.env)" in scene.results[0].warnings[0].message


async def test_a_loose_model_beside_bundles_is_reported_until_it_is_moved(scene):
    for path in ("loose.onnx", "a/m.onnx"):
        scene.drop(scene.model(1), path)
    async with scene.watched(bundle=True):
        assert await scene.reports(1) == [("in", "invalid-option")]
        os.renames(scene.folder / "loose.onnx", scene.folder / "b/loose.onnx")
        assert sorted((await scene.reports(3))[1:]) == [("a", 1), ("b", 1)]


async def test_a_file_that_is_open_for_writing_is_not_published(pipeline, anywhere):  # noqa: F811
    scene = Scene(pipeline, anywhere)
    add_model(scene.folder / "m.onnx", external=True)
    with ExitStack() as writer:
        content = writer.enter_context(mapped(scene.folder / "m.onnx.data"))
        content[0] = 1
        async with scene.watched():
            assert await scene.reports(1) == [("m", "source-changed")]
            assert "m.onnx.data is still open for writing" in scene.results[0].error.message
            content[0] = 2  # the page is dirty, so the times stay
            writer.close()
            assert (await scene.reports(2))[1] == ("m", 1)
    assert pipeline.registry.open(scene.results[1].name).files["m.onnx.data"].read_bytes()[0] == 2


async def test_a_write_through_a_mapping_gives_a_new_version(pipeline, anywhere):  # noqa: F811
    scene = Scene(pipeline, anywhere)
    add_model(scene.folder / "m.onnx", external=True)
    async with scene.watched(poll=True):
        await scene.reports(1)
        with mapped(scene.folder / "m.onnx.data") as content:
            content[0] ^= 1
        assert await scene.reports(2) == [("m", 1), ("m", 2)]


async def test_a_new_graph_waits_for_its_new_weights(scene, monkeypatch):
    old, new = (scene.model(seed, external=True, input_name=f"x{seed}") for seed in (1, 2))
    for suffix in (".data", ""):
        scene.drop(f"{old}{suffix}", f"m.onnx{suffix}")
    async with scene.watched():
        await scene.reports(1)
        monkeypatch.setattr(watcher, "_PATIENCE", NEVER)
        scene.drop(new, "m.onnx")
        await anyio.sleep(0.5)
        scene.drop(f"{new}.data", "m.onnx.data")
        assert await scene.reports(2) == [("m", 1), ("m", 2)]
    assert scene.results[1].digest == await scene.digest_of(new)


async def test_an_editors_swap_file_holds_up_no_bundle(scene):
    with open(make_bundle(scene.folder / "m") / ".config.json.swp", "wb"):
        async with scene.watched(bundle=True):
            assert await scene.reports(1) == [("m", 1)]
