"""Another machine publishes only the bytes that the sender has, read in place or shipped."""

import shutil

import pytest
import pytest_asyncio
from msgspec.structs import replace

import ingest
from ingest.job.files import with_all_files
from ingest.pipeline.local_runner import LocalRunner
from ingest.pipeline.shipment import InPlace, Shipment, run_elsewhere
from ingest.sources.bundles import local_bundle
from ingest.storage.stamps import Stamp
from tests.support.registries import flip, job_for, layers, refused, save, tree
from tests.support.running import debris

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def runner():
    yield (started := LocalRunner(1))
    await started.aclose()


class Sender:
    """A model in the folder `client`, and the kinds of job that it was sent as."""

    def __init__(self, root, runner, is_bundle):
        self.root, self.folder, self.runner, self.kinds = root, root / "client", runner, []
        self.registry = ingest.Registry(root / "registry")
        self.registry.create()
        path = save(layers(1), self.folder / "model.onnx", "weights/data")
        bundle = local_bundle(self.folder, ["model.onnx"], self.folder)
        self.job = job_for(self.registry, bundle if is_bundle else path)

    async def send(self, on_the_way=lambda sent: sent):
        async def submit(sent):
            self.kinds.append(type(sent))
            return await on_the_way(sent).run(self.runner)

        return await run_elsewhere(self.job, with_all_files(self.job.source, self.job.options), submit)

    def seen_from(self, other, sent):
        """The job as it is on a machine that has `other` in place of `client`, with equal stamps."""
        if isinstance(sent, Shipment):
            return sent
        files = {key: other / path.relative_to(self.folder) for key, path in sent.job.source.files.items()}
        job = replace(sent.job, source=replace(sent.job.source, files=files))
        return InPlace(job, {path: Stamp.of(path.stat()) for path in files.values()})

    def published(self):
        [only] = self.registry.list(all_versions=True)
        return {path: file.read_bytes() for path, file in self.registry.open(only.name).files.items()}


@pytest.fixture(params=[False, True], ids=["lone", "bundle"])
def sender(tmp_path, runner, request):
    yield (made := Sender(tmp_path, runner, request.param))
    assert debris(made.registry.path) == []


async def test_equal_files_are_read_in_place_and_the_stamps_are_the_senders(sender):
    clone = shutil.copytree(sender.folder, sender.root / "clone")
    outcome = await sender.send(lambda sent: sender.seen_from(clone, sent))
    assert (sender.kinds, sender.published()) == ([InPlace], tree(sender.folder))
    paths = (sender.folder / file for file in tree(sender.folder))
    assert outcome.files == {str(path): Stamp.of(path.stat()) for path in paths}


@pytest.mark.parametrize("name", ["weights/data", "model.onnx"], ids=["other weights", "no model at all"])
async def test_other_bytes_with_equal_stamps_are_not_the_senders(sender, name):
    clone = shutil.copytree(sender.folder, sender.root / "clone")
    (clone / name).write_bytes(b"\xff" * (clone / name).stat().st_size)
    await sender.send(lambda sent: sender.seen_from(clone, sent))
    assert (sender.kinds, sender.published()) == ([InPlace, Shipment], tree(sender.folder))


async def test_a_file_that_is_rewritten_after_the_check_of_its_stamp_is_not_published(sender):
    def rewrite(sent):
        flip(sender.folder / "weights/data", 5)
        return sender.seen_from(sender.folder, sent)

    with refused("source-changed", "data changed while it was being read"):
        await sender.send(rewrite)
    assert not list(sender.registry.list())


async def test_a_bad_model_fails_without_being_shipped(sender):
    sender.job = replace(sender.job, policy=ingest.Policy(max_opset=9))
    with refused("policy"):
        await sender.send()
    assert sender.kinds == [InPlace]


async def test_a_shipment_is_published_only_as_it_was_sent(sender):
    def damage(sent):
        if isinstance(sent, InPlace):
            return replace(sent, stamps={sender.root / "absent": Stamp(0, 0, 0, 0)})
        flip(sender.registry.path / sent.keys["weights/data"], 5)
        return sent

    with refused("source-changed", "weights/data did not arrive as it was sent"):
        await sender.send(damage)
    assert not list(sender.registry.list())
