"""`AsyncRegistry`, against the blocking registry and the files themselves."""

import asyncio
import gc
import inspect
import threading
import time
from contextlib import aclosing

import anyio
import numpy as np
import pytest
from blake3 import blake3

import ingest
from ingest.heap import postpone_full_collection
from tests.support.registries import add, chunk_file, flip, layers, refused, save, square, tree
from tests.support.running import PATIENCE, until

FORMS = {
    ingest.Registry: ingest.AsyncRegistry,
    ingest.Model: ingest.AsyncModel,
    ingest.Part: ingest.AsyncPart,
}


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


@pytest.mark.parametrize(("blocking", "awaited"), FORMS.items())
def test_it_has_every_member_with_the_same_parameters(blocking, awaited):
    assert set(public(blocking)) <= set(public(awaited))
    for name in filter(lambda name: inspect.isfunction(getattr(blocking, name)), public(blocking)):
        ours, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in (awaited, blocking))
        assert [*ours.values()] == [*theirs.values()], name
    assert [*inspect.signature(ingest.AsyncRegistry).parameters] == [
        *inspect.signature(ingest.Registry).parameters
    ]


async def test_it_gives_what_the_blocking_registry_gives(pair, tmp_path):
    blocking, direct = pair
    add(direct, source := save(layers(1, 2, side=600), tmp_path / "in/model.onnx", "w.bin"))
    add(direct, layers(3, side=600))
    registry, other = ingest.AsyncRegistry(blocking), ingest.AsyncRegistry(tmp_path / "other")
    await registry.alias("m@1", "prod")
    await registry.tag("m@prod", {"a": "b"})
    model = await registry.open("m@prod")
    assert (model.version, await model.aliases(), await model.tags()) == (1, ["prod"], {"a": "b"})
    assert await registry.list(all_versions=True) == await registry.versions("m") == direct.versions("m")
    assert (len((await model.graph()).nodes), await model.parameters()) == (2, 2 * 600**2)
    await model.export(tmp_path / "out/model.onnx", original=True)
    assert tree(tmp_path / "out") == tree(source.parent)
    for path, file in (await model.files()).items():
        content = b"".join([chunk async for chunk in file.chunks()])
        assert content == await file.read_bytes() == (source.parent / path).read_bytes()
        assert (file.size, await file.digest()) == (len(content), blake3(content).hexdigest())
    weight = (await model.tensors())["w1"]
    assert b"".join([chunk async for chunk in weight.chunks()]) == square(2, 600).tobytes()
    np.testing.assert_array_equal(await weight.numpy(), square(2, 600))
    [y] = (await model.session()).run(None, {"x0": np.eye(600, dtype=np.float32)})
    np.testing.assert_allclose(y, square(1, 600) @ square(2, 600), atol=1e-5)
    assert (await registry.copy("m@prod", other)).status == "published"
    assert (await model.check(against=await other.open("m"))).passed
    async with registry.temporary_folder() as folder:
        assert folder.is_dir()
    assert not folder.exists()
    with refused("unknown-model"):
        await registry.open("none")


async def test_no_attribute_makes_a_request(in_bucket, proxy):
    add(in_bucket, layers(1, side=600))
    reached = [await (registry := ingest.AsyncRegistry(in_bucket.url)).open("m") for _ in range(3)]
    things = [registry, reached[0], reached[0].part()]
    things += [*(await reached[1].files()).values(), *(await reached[2].tensors()).values()]
    proxy.requests.clear()
    for thing in things:
        assert repr(thing).startswith("<async ")
        for name in set(public(thing)) - ({"path"} if thing is registry else set()):
            getattr(thing, name)
    assert proxy.requests == []


async def test_a_pipeline_takes_it_and_callbacks_run_on_the_loop(tmp_path):
    registry, threads = ingest.AsyncRegistry(tmp_path / "registry"), []
    async with ingest.Pipeline(registry, jobs=1) as pipeline:
        await pipeline.add(layers(1), "m")
    await registry.mirror(
        tmp_path / "mirror", on_step=lambda step: threads.append(threading.current_thread())
    )
    assert threads == [threading.current_thread()]
    await registry.mirror(tmp_path / "second", on_step=(steps := asyncio.Queue()).put)
    assert steps.get_nowait().version == 1
    with pytest.raises(RuntimeError, match="StopIteration"):
        await registry.run(next, iter([]))


async def test_a_callbacks_own_task_is_not_cancelled_with_the_call(in_bucket, tmp_path):
    async def on_step(step):
        later.append(asyncio.create_task(ask()))
        await asyncio.Event().wait()

    async def ask():
        await is_over.wait()
        return await asyncio.to_thread(in_bucket.aliases, "m")

    later, is_over = [], asyncio.Event()
    add(in_bucket, layers(1))
    before = asyncio.all_tasks()
    await cancel_natively(
        ingest.AsyncRegistry(in_bucket).mirror(tmp_path / "m", on_step=on_step), lambda: later
    )
    is_over.set()
    assert await later[0] == {}
    assert asyncio.all_tasks() == before


async def test_a_damaged_stream_raises_before_it_is_whole(registry):
    add(registry, layers(1, side=1500))
    flip(chunk_file(registry, "m"), 5)
    model = await ingest.AsyncRegistry(registry).open("m")
    for content in (*(await model.files()).values(), *(await model.tensors()).values()):
        received = 0
        with refused("damaged"):
            async for chunk in content.chunks():
                received += len(chunk)
        assert received < 4 * 1500**2


async def cancel_natively(call, has_begun):
    task = asyncio.create_task(call)
    await until(has_begun)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def cancel_by_scope(call, has_begun):
    async def run():
        await call

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await until(has_begun)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("cancel", [cancel_natively, cancel_by_scope])
@pytest.mark.parametrize("flags", [{}, {"original": True}, {"layout": "numpy"}], ids=str)
async def test_a_cancelled_export_leaves_nothing_though_the_bucket_hangs(
    in_bucket, proxy, tmp_path, cancel, flags
):
    add(in_bucket, layers(1, 2, side=600))
    model = await ingest.AsyncRegistry(in_bucket.url, timeout=10 * PATIENCE).open("m")
    (out := tmp_path / "out").mkdir()
    with proxy.hanging(lambda method, key: "/c." in key) as held:
        await cancel(model.export(out / "m", **flags), lambda: held and any(out.iterdir()))
        assert list(out.iterdir()) == []
    await model.export(out / "m", **flags)
    assert [path.name for path in out.iterdir()] == ["m"]


async def test_a_cancelled_copy_publishes_nothing_and_ends_its_lease(registry, in_bucket, proxy):
    add(registry, layers(1, side=600))
    with proxy.hanging(lambda method, key: method == "PUT" and "/values/" in key) as held:
        await cancel_natively(ingest.AsyncRegistry(registry).copy("m", in_bucket.url), lambda: held)
        await until(lambda: not in_bucket.repository.storage.names("staging"))
    assert list(in_bucket.list()) == []


CHANGES = {
    "copy": lambda source, target: source.copy("m", target, name="new", aliases=["prod"]),
    "rebuild": lambda source, target: target.rebuild("m", ingest.Options(dims={"N": 1})),
    "remove": lambda source, target: target.remove("m", force=True),
    "gc": lambda source, target: target.gc(),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_begun", [False, True], ids=["at its first read", "at its change"])
@pytest.mark.parametrize("change", CHANGES)
async def test_a_cancelled_change_is_whole_or_not_made(registry, in_bucket, proxy, change, is_begun):
    def slow(method, key):
        is_change = (method == "PUT" and "/registry/models/" in key) or (
            method == "POST" and storage.names("fences")
        )
        if not reached and (is_change or not is_begun):
            reached.append(key)
            time.sleep(2.2 if change == "remove" and is_begun else 0.5)  # no clean-up would wait so long

    storage, reached = in_bucket.repository.storage, []
    for each in (registry, in_bucket):
        add(each, layers(1, side=600), "gone")
        each.remove("gone")
        add(each, layers(2))
        each.tag("m", {"a": "b"})
    proxy.before = slow
    await cancel_natively(CHANGES[change](*map(ingest.AsyncRegistry, (registry, in_bucket))), lambda: reached)
    await until(lambda: not storage.names("staging"))
    made = {"copy": ["m@1", "new@1"], "rebuild": ["m@1", "m@2"], "remove": [], "gc": ["m@1"]}[change]
    tags = {each.ref: in_bucket.open(each.ref).tags for each in in_bucket.list(all_versions=True)}
    assert tags == {ref: {"a": "b"} for ref in (made if is_begun else ["m@1"])}
    assert (storage.names("fences"), in_bucket.verify().ok) == ([], True)


async def test_calls_that_hang_take_no_thread_from_the_program(in_bucket, proxy):
    add(in_bucket, layers(1))
    registry = ingest.AsyncRegistry(in_bucket)
    with proxy.hanging() as held:
        calls = asyncio.gather(*(registry.aliases("m") for _ in range(50)))
        await until(lambda: len(held) == 50)
        assert await anyio.to_thread.run_sync(int) == await asyncio.to_thread(int)
    assert await calls == [{}] * 50


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_stream_that_is_left_closes_its_source_on_a_thread(registry, is_cancelled):
    def source():
        try:
            while True:
                yield bytes(1 << 20)
                time.sleep(0.2)
        finally:
            closers.append(threading.current_thread())

    closers = []
    async with aclosing(ingest.AsyncRegistry(registry).stream(source())) as chunks:
        await anext(chunks)
        with anyio.move_on_after(0.05 if is_cancelled else None):
            await anext(chunks)
    assert len(closers) == 1
    assert closers != [threading.current_thread()]


def test_a_full_collection_is_postponed_once_and_then_all_is_as_before():
    def full_collections():
        return gc.get_stats()[2]["collections"]

    gc.collect()
    count, thresholds = full_collections(), gc.get_threshold()
    objects = len(gc.get_objects())  # as many again would bring several
    postpone_full_collection(2 * objects)
    raised, kept = gc.get_threshold(), [[] for _ in range(objects)]
    postpone_full_collection(4 * objects)
    assert (full_collections(), gc.get_threshold()) == (count, raised)
    while full_collections() == count:
        kept += [[] for _ in range(objects // 2)]
    assert gc.get_threshold() == thresholds
