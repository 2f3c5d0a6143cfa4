"""How a module takes its inputs, holds its constants and gives its outputs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ingest.codegen.numpy_module.kernels.common import Array


class Input(NamedTuple):
    """An input of the model. A dtype or a shape of None is not known, and text names a variable dim."""

    name: str
    dtype: Any = None
    shape: tuple[int | str, ...] | None = None
    default: Any = None
    containers: tuple[str, ...] = ()
    """What holds the tensors, outermost first: "sequence" for a list, and "optional" for what may be None."""


def bind_inputs(expected: Sequence[Input], inputs: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    """The arguments of a call, checked and in the model's order."""
    if len(inputs) > len(expected):
        raise TypeError(f"the model has {len(expected)} inputs, and got {len(inputs)}")
    given = {port.name: one for port, one in zip(expected, inputs, strict=False)}
    if twice := given.keys() & named.keys():
        raise TypeError(f"these inputs were given twice: {sorted(twice)}")
    if unknown := named.keys() - {port.name for port in expected}:
        raise TypeError(f"the model has no such inputs: {sorted(unknown)}")
    defaults = {port.name: None for port in expected if port.containers[:1] == ("optional",)}
    defaults |= {port.name: port.default for port in expected if port.default is not None}
    given = defaults | given | named
    if missing := [port.name for port in expected if port.name not in given]:
        raise TypeError(f"these inputs are missing: {missing}")
    arguments = [checked_input(given[port.name], port) for port in expected]
    check_named_dims(expected, arguments)
    return arguments


def check_named_dims(expected: Sequence[Input], arguments: list[Any]) -> None:
    """Dims of one name must be equal, since the model was simplified on that promise."""
    sizes: dict[int | str, int] = {}
    for port, x in zip(expected, arguments, strict=True):
        if port.shape and not port.containers:
            for dim, size in zip(port.shape, x.shape, strict=True):
                if (before := sizes.setdefault(dim, size)) != size:
                    raise ValueError(
                        f"the dim {dim!r} is {size} in the input {port.name!r}, and {before} before"
                    )


def checked_input(given: Any, port: Input) -> Any:
    """An input with its tensors as read-only arrays. Only Python's own numbers and lists are converted."""
    if port.containers:
        inner = port._replace(containers=port.containers[1:])
        if port.containers[0] == "optional":
            return None if given is None else checked_input(given, inner)
        if not isinstance(given, list | tuple):
            raise TypeError(f"the input {port.name!r} must be a list, not {type(given).__name__}")
        return [checked_input(item, inner) for item in given]
    x = np.asarray(given, object if port.dtype is object else None)
    if port.dtype is object and not all(isinstance(item, str) for item in x.flat):
        raise TypeError(f"the input {port.name!r} must hold only strings")
    if port.dtype is not None and x.dtype != port.dtype:
        dtype = np.dtype(port.dtype)
        convertible = {"b": "b", "f": "iuf", "c": "iufc"}.get(dtype.kind, "iu")
        if hasattr(given, "dtype") or (x.size and x.dtype.kind not in convertible):
            raise TypeError(f"the input {port.name!r} must be {dtype}, not {x.dtype}")
        x = np.array(x.tolist(), dtype).reshape(x.shape)  # this way refuses an integer out of range
    if port.shape is not None:
        sizes = zip(port.shape, x.shape, strict=False)
        if x.ndim != len(port.shape) or any(isinstance(dim, int) and dim != size for dim, size in sizes):
            raise ValueError(f"the input {port.name!r} must have the shape {port.shape}, not {x.shape}")
    return constant(x.view(), x.dtype)


def unshared(result: Any, seen: set[int]) -> Any:
    """A result whose arrays the caller may write to: none shares memory with a constant or another array."""
    if result is None:
        return None
    if isinstance(result, list | tuple):
        return type(result)(unshared(item, seen) for item in result)
    x = np.asarray(result)
    memory = id(x if x.base is None else x.base)
    if memory in seen or not (x.flags.writeable and x.flags.c_contiguous):
        return x.copy()
    seen.add(memory)
    return x


def constant(elements: Any, dtype: Any) -> Array:
    x = np.asarray(elements, dtype)
    x.flags.writeable = False
    return x


def map_file(name: str, size: int) -> Array:
    """The bytes of a file beside this one, which are read only when they are used."""
    path = Path(__file__).with_name(name)  # not resolved, since each file may be a link into a cache
    if (found := path.stat().st_size) != size:
        raise ValueError(f"{path} has {found} bytes, and this model's weights have {size}")
    return np.memmap(path, mode="r")


def unpacked(packed: Array, bits: int, dtype: Any, shape: tuple[int, ...]) -> Array:
    """Integers of 2 or 4 bits, which fill each byte from its lowest bit up."""
    elements = np.empty((len(packed), 8 // bits), dtype)
    for place in range(8 // bits):
        on_top = packed * np.uint8(1 << (8 - bits * (place + 1)))
        np.right_shift(on_top.view(dtype), 8 - bits, out=elements[:, place])
    return elements.reshape(-1)[: math.prod(shape)].reshape(shape)
