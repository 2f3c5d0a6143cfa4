"""A version for asyncio, with its parts, files and tensors.

No attribute reads anything. Whatever does is an async method, even if the blocking class has a property.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from ingest.options import Options
from ingest.registry.awaiting import OnThreads, awaited, entered
from ingest.registry.format.manifest import Description, Manifest
from ingest.registry.model import Model
from ingest.registry.part import Part

if TYPE_CHECKING:
    from ingest.ir import DType, Graph, TensorData
    from ingest.ir.dtypes import Array
    from ingest.registry.original import OriginalFile


class AsyncTensor(OnThreads["TensorData"]):
    """A constant of a model."""

    blocking: TensorData

    @property
    def dtype(self) -> DType:
        return self.blocking.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blocking.shape

    @property
    def size(self) -> int:
        """The number of its elements."""
        return self.blocking.size

    async def nbytes(self) -> int:
        return await self.run(lambda: self.blocking.nbytes)

    async def digest(self) -> str:
        return await self.run(lambda: self.blocking.digest)

    async def numpy(self) -> Array:
        """Read-only, and mapped where that is possible."""
        return await self.run(self.blocking.numpy)

    async def tobytes(self) -> bytes:
        return await self.run(self.blocking.tobytes)

    def chunks(self) -> AsyncGenerator[bytes, None]:
        """The bytes, as in ONNX's `raw_data`. The last of them come only if all are as they were stored."""
        return self.stream(self.blocking.chunks())

    def __repr__(self) -> str:
        return f"<async tensor {self.dtype}{list(self.shape)}>"


class AsyncFile(OnThreads["OriginalFile"]):
    """One source file of a version."""

    blocking: OriginalFile

    @property
    def path(self) -> str:
        return self.blocking.path

    @property
    def location(self) -> str:
        """The model's name for a data file. It is empty for a lone model's own file."""
        return self.blocking.location

    @property
    def size(self) -> int:
        return self.blocking.size

    async def digest(self) -> str:
        """The BLAKE3 hash of its bytes."""
        return await self.run(lambda: self.blocking.digest)

    async def read(self, offset: int, length: int) -> bytes:
        """These bytes, or as many of them as lie before the end."""
        return await self.run(self.blocking.read, offset, length)

    async def read_bytes(self) -> bytes:
        return await self.run(self.blocking.read_bytes)

    def chunks(self) -> AsyncGenerator[bytes, None]:
        """The whole file. The last of it comes only if all is as it was stored."""
        return self.stream(self.blocking.chunks())

    def __repr__(self) -> str:
        return f"<async file {self.path!r}>"


class AsyncPart(OnThreads[Part]):
    """One ONNX file of a version: an IR with its weights."""

    @property
    def path(self) -> str:
        """Where the ONNX file lies among the version's files."""
        return self.blocking.path

    @property
    def description(self) -> Description:
        """What the manifest says of this IR."""
        return self.blocking.description

    async def non_standard_operators(self) -> list[str]:
        """Those that ONNX does not define."""
        return await self.run(lambda: self.blocking.non_standard_operators)

    async def graph(self) -> Graph:
        """The IR. Reading one of its constants blocks, so do that through `tensors` or `run`."""
        return await self.run(lambda: self.blocking.graph)

    async def tensors(self) -> dict[str, AsyncTensor]:
        """Every constant and input default by name."""
        return await self.run(
            lambda: {name: AsyncTensor(data, self._threads) for name, data in self.blocking.tensors.items()}
        )

    async def parameters(self) -> int:
        """How many the weights hold, as `cost` counts them."""
        return await self.run(lambda: self.blocking.parameters)

    async def original_files(self) -> list[AsyncFile]:
        """The source's ONNX file and then its data files."""
        return [AsyncFile(file, self._threads) for file in await self.run(self.blocking.original_files)]

    graph_json = awaited(Part.graph_json)
    zarr = awaited(Part.zarr)
    fetching = entered(Part.fetching)
    session = awaited(Part.session)
    check = awaited(Part.check)
    cost = awaited(Part.cost)
    export = awaited(Part.export)


class AsyncModel(AsyncPart):
    """A version, as `AsyncRegistry.open` gives it. If it has one part, it answers for that itself."""

    blocking: Model

    @property
    def manifest(self) -> Manifest:
        return self.blocking.manifest

    @property
    def name(self) -> str:
        return self.blocking.name

    @property
    def version(self) -> int:
        return self.blocking.version

    @property
    def options(self) -> Options:
        """The options with which the version was made."""
        return self.blocking.options

    @property
    def parts(self) -> dict[str, AsyncPart]:
        """Each ONNX file by its path. A lone model's is `model.onnx`."""
        return {path: AsyncPart(part, self._threads) for path, part in self.blocking.parts.items()}

    def part(self, path: str | None = None) -> AsyncPart:
        """The part at `path`, or with None the only one."""
        return AsyncPart(self.blocking.part(path), self._threads)

    def manifest_of(self, part: str | None) -> Manifest:
        """The manifest, or with `part` as it would be if the bundle had only that one."""
        return self.blocking.manifest_of(part)

    async def aliases(self) -> list[str]:
        return await self.run(lambda: self.blocking.aliases)

    async def tags(self) -> dict[str, str]:
        return await self.run(lambda: self.blocking.tags)

    async def files(self) -> dict[str, AsyncFile]:
        """Every source file by its path. A lone model's own is first."""
        files = await self.run(lambda: self.blocking.files)
        return {path: AsyncFile(file, self._threads) for path, file in files.items()}

    check = awaited(Model.check)
