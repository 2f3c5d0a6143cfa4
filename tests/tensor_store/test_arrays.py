"""What the store writes, read back by stock zarr and by the store itself."""

import warnings

import numpy as np
import psutil
import pytest
import zarr

from ingest.errors import Code, IngestError
from ingest.ir import DType, MemoryData
from ingest.storage.folder import Folder
from ingest.tensor_store.folder_store import FolderStore
from ingest.tensor_store.layout import CHUNK_BYTES
from ingest.tensor_store.stored_data import StoredData
from ingest.tensor_store.tensor_writer import TensorWriter
from tests.support.registries import flip, refused

NUMERIC = [dtype for dtype in DType if dtype not in (DType.UNDEFINED, DType.STRING)]
both_encodings = pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"])


def tensor(dtype, shape, below=2, seed=0):
    nbytes = (int(np.prod(shape)) * dtype.bits + 7) // 8
    return MemoryData(
        dtype, shape, np.random.default_rng(seed).integers(0, below, nbytes, np.uint8).tobytes()
    )


def put(root, *tensors, compress=False):
    store = FolderStore(Folder(root))
    with store.storage.leases.take() as lease, TensorWriter(store, lease.id, compress=compress) as writer:
        for data in tensors:
            writer.add(data)
        writer.claim()
        return store, writer.enter()


def stock(store, data):
    with warnings.catch_warnings(action="error"):
        return zarr.open_array(store.folder(data.digest), mode="r")


@both_encodings
@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_every_dtype(tmp_path, dtype, compress):
    data = tensor(dtype, (67, 3, 33))
    store, _ = put(tmp_path, data, compress=compress)
    array, stored = stock(store, data), StoredData.open(store, data.digest)
    assert array[...].tobytes() == stored.tobytes() == data.tobytes()
    assert (array.attrs["dtype"], array.attrs["shape"]) == (str(dtype), [67, 3, 33])
    assert array.shape == (data.shape if dtype.bits >= 8 else (data.nbytes,))
    assert not dtype.is_native or array.dtype == dtype.numpy
    assert stored.numpy().tobytes() == data.numpy().tobytes()
    assert not stored.numpy().flags.writeable
    assert bool(stored.layout.compressed_bytes) == compress


@both_encodings
@pytest.mark.parametrize(
    "shape", [(1009, 701), (700_001,), (1, 1, 700_001), (3, 600_000), (2, 300_007), (2, 3, 900, 400)], ids=str
)
def test_large_arrays_are_sharded(tmp_path, shape, compress):
    data = tensor(DType.FLOAT32, shape)
    store, added = put(tmp_path, data, compress=compress)
    array, stored = stock(store, data), StoredData.open(store, data.digest)
    assert array.shards is not None
    assert np.prod(array.chunks) * 4 <= max(CHUNK_BYTES, 300_007 * 4)
    assert array[...].tobytes() == stored.numpy().tobytes() == data.tobytes()
    assert np.array_equal(array[-1], data.numpy()[-1])
    assert stored.read(CHUNK_BYTES - 5, CHUNK_BYTES) == data.tobytes()[CHUNK_BYTES - 5 :][:CHUNK_BYTES]
    assert added == stored.path.stat().st_size < data.nbytes * 1.01
    assert compress or stored.path.read_bytes().startswith(data.tobytes())
    stored.check()


@pytest.mark.parametrize("shape", [(), (4,), (2, 2)], ids=str)
def test_strings(tmp_path, shape):
    strings = [b"long" * 400_000, b"", b"\xff\x00", "名".encode()][: int(np.prod(shape))]
    data = MemoryData.of(np.array(strings, object).reshape(shape))
    store, _ = put(tmp_path, data, compress=True)
    assert b'"data_type":"bytes"' in (store.folder(data.digest) / "zarr.json").read_bytes()
    assert np.array(stock(store, data)[...], object).ravel().tolist() == strings
    assert StoredData.open(store, data.digest).numpy().tolist() == data.numpy().tolist()


def test_what_compresses_badly_stays_raw(tmp_path):
    data = tensor(DType.UINT8, (3, CHUNK_BYTES), below=256)
    store, _ = put(tmp_path, data, compress=True)
    stored = StoredData.open(store, data.digest)
    assert stored.layout.compressed_bytes is None
    assert stock(store, data)[...].tobytes() == data.tobytes()


def test_equal_tensors_are_stored_once(tmp_path):
    store, added = put(tmp_path, *[tensor(DType.FLOAT32, (512, 512)) for _ in range(8)])
    assert (added, len(store.sizes())) == (1 << 20, 1)
    assert put(tmp_path, tensor(DType.FLOAT32, (512, 512)), compress=True)[1] == 0
    assert put(tmp_path, tensor(DType.INT32, (512, 512)), tensor(DType.FLOAT32, (1024, 256)))[1] == 2 << 20


def test_nothing_enters_before_the_commit_and_the_loser_of_a_race_keeps_no_copy(tmp_path):
    data, store = tensor(DType.FLOAT32, (999,)), FolderStore(Folder(tmp_path))
    with store.storage.leases.take() as lease, TensorWriter(store, lease.id) as writer:
        writer.add(data)
        assert (writer.claim(), store.sizes()) == ([data.digest], {})
        assert put(tmp_path, data)[1] == data.nbytes
        assert writer.enter() == 0
        assert not [path for path in lease.folder.iterdir() if path.is_dir()]


class Shifting(MemoryData):
    """Like a file that is written through a mapping: other bytes at each read, and no sign of it."""

    def chunks(self):
        self._bytes = bytes([self._bytes[0] + 1]) + self._bytes[1:]
        return super().chunks()


@both_encodings
def test_bytes_that_change_after_the_hash_are_not_stored(tmp_path, compress):
    with refused("source-changed"):
        put(tmp_path, Shifting(DType.UINT8, (1 << 20,), bytes(1 << 20)), compress=compress)
    assert not FolderStore(Folder(tmp_path)).sizes()


def test_a_view_knows_its_base(tmp_path):
    data = tensor(DType.FLOAT32, (30, 40))
    store, _ = put(tmp_path, data)
    view = StoredData(store, data.digest, data.dtype, (40, 30))
    assert (view.base.shape, view.base.digest) == ((30, 40), data.digest)
    assert view.digest == data.reshaped((40, 30)).digest
    assert np.array_equal(view.numpy(), data.numpy().reshape(40, 30))


def test_a_mapped_array_holds_no_descriptor(tmp_path):
    data = tensor(DType.FLOAT32, (600, 600))
    store, _ = put(tmp_path, data)
    process, path = psutil.Process(), str(StoredData.open(store, data.digest).path)
    before = process.num_fds()
    held = [StoredData.open(store, data.digest).numpy() for _ in range(1100)]
    assert process.num_fds() <= before
    assert np.array_equal(held[-1], data.numpy())
    assert path in [mapping.path for mapping in process.memory_maps()]
    del held
    assert path not in [mapping.path for mapping in process.memory_maps()]


DAMAGE = {
    "first byte": lambda chunk: flip(chunk, 0),
    "stated size": lambda chunk: flip(chunk, 7),
    "middle": lambda chunk: flip(chunk, 5000),
    "index": lambda chunk: flip(chunk, -2),
    "cut": lambda chunk: chunk.write_bytes(chunk.read_bytes()[:-1]),
    "no chunk": lambda chunk: chunk.unlink(),
    "no metadata": lambda chunk: chunk.with_name("zarr.json").unlink(),
    "wrong metadata": lambda chunk: chunk.with_name("zarr.json").write_text(
        chunk.with_name("zarr.json").read_text().replace("little", "big")
    ),
}


@both_encodings
@pytest.mark.parametrize("harm", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_found(tmp_path, harm, compress):
    data = tensor(DType.FLOAT32, (600, 600))
    store, _ = put(tmp_path, data, compress=compress)
    harm(StoredData.open(store, data.digest).path)
    with pytest.raises(IngestError) as raised:
        StoredData.open(store, data.digest).check()
    assert raised.value.code is Code.DAMAGED
    assert put(tmp_path, data, compress=not compress)[1] > 0
    StoredData.open(store, data.digest).check()
    assert stock(store, data)[...].tobytes() == data.tobytes()
    assert len(list(store.folder(data.digest).iterdir())) == 2


def test_a_digest_is_never_a_path(tmp_path):
    with pytest.raises(IngestError, match="not the digest"):
        FolderStore(Folder(tmp_path)).folder("../" + "a" * 61)
