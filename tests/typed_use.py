"""What a user's type checker must accept. `make lint` runs mypy on it."""

from pathlib import Path
from typing import assert_type

from ingest import AsyncRegistry, Manifest, Outcome, Report, ops


def first_step(op: ops.Conv2d | ops.MaxPool1d | ops.ConvTranspose3d) -> int:
    return op.strides[0] * op.dilations[0]


async def served(
    registry: AsyncRegistry, other: AsyncRegistry
) -> tuple[dict[str, int], list[Manifest], bytes]:
    """Each `ignore` is a mistake that must be found: strict mypy reports one that is not needed."""
    model = await registry.open("m@prod")
    await model.export("out.onnx", original=True)
    await model.export("out.onnx", orignal=True)  # type: ignore[call-arg]
    await registry.alias("m@1", 2)  # type: ignore[arg-type]
    assert_type(await registry.copy("m", other), Outcome)
    assert_type(await model.check(against=model, on_error=print), Report)
    async with registry.temporary_folder() as folder:
        assert_type(folder, Path)
    async for followed in registry.follow("m@prod"):
        assert_type(await followed.tags(), dict[str, str])
    return (
        await registry.aliases("m"),
        await registry.list(),
        await anext((await model.tensors())["w"].chunks()),
    )
