"""Models with weights, and their way into a registry without a worker."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingest
from ingest.job.graph_source import source_of_graph
from ingest.job.job import Job
from ingest.job.rebuild import run_here
from ingest.job.source import Source
from ingest.processes.host import Host
from ingest.progress import BytesDone
from ingest.wire.files import MemoryFile
from tests.support.models import model


def square(seed, side=32):
    """Floats with few bits set, which compress well."""
    return np.random.default_rng(seed).integers(-8, 8, (side, side)).astype(np.float32) / 64


def layers(*seeds, side=32):
    """A chain of MatMuls whose weights w0, w1… follow from the seeds."""
    nodes = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(len(seeds)))
    text = f"g (float[N, {side}] x0) => (float[N, {side}] x{len(seeds)}) {{ {nodes} }}"
    return model(text, **{f"w{i}": square(seed, side) for i, seed in enumerate(seeds)})


def make_external(tensor, location, offset=0):
    """Point a TensorProto at a data file, and return the bytes that belong there."""
    content = tensor.raw_data
    onnx.external_data_helper.set_external_data(tensor, location, offset, len(content))
    tensor.ClearField("raw_data")
    return content


def save(proto, path, *locations):
    """Write a model, with its first initializers appended to these data files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for tensor, location in zip(proto.graph.initializer, locations, strict=False):
        (file := path.parent / location).parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as data:
            data.write(make_external(tensor, location, data.tell()))
    path.write_bytes(proto.SerializeToString())
    return path


def job_for(registry, source, name="m", options=None, **fields):
    """`source` is a ModelProto, a path or a `Source`."""
    if isinstance(source, onnx.ModelProto):
        source = Source.lone_model(MemoryFile(source.SerializeToString()))
    elif isinstance(source, Path):
        source = Source.local_model(source.absolute())
    options = options or ingest.Options()
    return Job(registry=registry, source=source, name=name, origin="test", options=options, **fields)


class Listening(Host):
    """Calls `on_bytes(done, total)` on the threads that read a source, each time that they have read some."""

    def __init__(self, on_bytes, monkeypatch):
        monkeypatch.setattr("ingest.job.shares.REPORT_SECONDS", 0)
        self._on_bytes = on_bytes

    def report(self, progress):
        if isinstance(progress, BytesDone):
            self._on_bytes(progress.done, progress.total)


def add(registry, source, name="m", options=None, host=None, **fields):
    """Run a job and the real commit in this process, which saves starting a worker."""
    if not isinstance(source, ingest.ir.Graph):
        return run_here(job_for(registry, source, name, options, **fields), host)
    with registry.temporary_folder() as folder:
        exported = source_of_graph(
            source, folder, options or ingest.Options(), fields.get("policy", ingest.Policy()), lambda: None
        )
        return add(registry, exported, name, options, host, **fields)


def original(registry, ref):
    """The bytes of a version's model file."""
    return b"".join(map(bytes, registry.open(ref).original_files()[0].chunks()))


def sources(registry):
    return {manifest.ref: original(registry, manifest.ref) for manifest in registry.list(all_versions=True)}


def chunk_file(registry, ref, weight=0):
    return registry.open(ref).tensors[registry.open(ref).manifest.weights[weight].name].path


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x40
    path.write_bytes(content)


def tree(folder):
    """The content of every file under a folder, by relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def refused(code, match=None):
    with pytest.raises(ingest.IngestError, match=match) as raised:
        yield raised
    assert raised.value.code == code
