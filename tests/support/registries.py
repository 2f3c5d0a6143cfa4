"""Models with weights, and their way into a registry without the pipeline."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingest
from ingest.ingestion.job import prepare_model, publish_prepared
from ingest.wire.sources import BytesSource, FileSource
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


def add(registry, source, name="m", options=None, **arguments):
    """Ingest a ModelProto, a path or a Graph in this process."""
    if isinstance(source, onnx.ModelProto):
        source = BytesSource(source.SerializeToString())
    elif isinstance(source, Path):
        source = FileSource(source)
    with registry.staging() as staging:
        options = options or ingest.Options()
        prepared = prepare_model(registry, source, name, options, origin="test", job=staging.job, **arguments)
        return publish_prepared(registry, *prepared)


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
        yield
    assert raised.value.code == code
