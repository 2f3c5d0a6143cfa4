"""Seeded random models that are rich in what the passes look for. Nothing here uses the product.

A dim is tracked as its sizes at two unrelated settings of the symbols `n` and `m`, so dims that are equal
here are equal as expressions. onnxruntime has the last word on whether a model runs at a given size.
"""

import math
import random
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from onnx import helper, numpy_helper

from tests.support.judge import REFUSALS, session

F32, F64, I32, I64, U8, BOOL = map(np.dtype, ("float32", "float64", "int32", "int64", "uint8", "bool"))
SYMBOLS = {(11, 17): "n", (13, 19): "m"}
ONE = (1, 1)
END = (1 << 63) - 1


def fixed(size):
    return size, size


def is_fixed(dim):
    return dim[0] == dim[1]


def product(shape):
    return tuple(math.prod(dim[point] for dim in shape) for point in (0, 1))


def broadcast(*shapes):
    rank = max(map(len, shapes))
    columns = [
        set(column) - {ONE} for column in zip(*((ONE,) * (rank - len(s)) + s for s in shapes), strict=True)
    ]
    return None if any(len(c) > 1 for c in columns) else tuple(next(iter(c), ONE) for c in columns)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


@dataclass(frozen=True)
class Var:
    name: str
    dtype: np.dtype
    shape: tuple
    rounded: bool = False
    """Whether two right implementations may differ in its last bits. Nothing discontinuous reads it."""

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.dtype.kind == "f"


class Scope:
    """One graph while it is written."""

    def __init__(self, model, outer=(), depth=0):
        self.model, self.rng, self.opset, self.depth = model, model.rng, model.opset, depth
        self.values, self.nodes, self.initializers = list(outer), [], []

    def name(self):
        return f"v{next(self.model.counter)}"

    def chance(self, share=0.5):
        return self.rng.random() < share

    def node(self, op, inputs, dtype=None, shape=None, rounded=False, more=(), **attributes):
        """A node's first output, by default with the type of its first input."""
        given = [value for value in inputs if value]
        shape = tuple(given[0].shape if shape is None else shape)
        made = Var(self.name(), dtype or given[0].dtype, shape, rounded or any(v.rounded for v in given))
        names = [value.name if value else "" for value in inputs]
        self.nodes.append(helper.make_node(op, names, [made.name, *more], **attributes))
        return made

    def constant(self, values, dtype=I64):
        array, name = np.asarray(values, dtype), self.name()
        if self.chance(0.3):
            self.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        else:
            self.initializers.append(numpy_helper.from_array(array, name))
        return Var(name, array.dtype, tuple(map(fixed, array.shape)))

    def numbers(self, sizes, dtype, choices=(-3, -2, -1, 0, 1, 2, 3)):
        values = np.array(self.rng.choices(choices, k=math.prod(sizes))).reshape(sizes)
        return self.constant(values.astype(dtype), dtype)

    def with_axes(self, op, x, axes, shape, since=13, **attributes):
        if self.opset >= 11:
            axes = [axis - max(x.rank, len(shape)) * self.chance(0.3) for axis in axes]
        if self.opset < since:
            return self.node(op, [x], shape=shape, axes=axes, **attributes)
        return self.node(op, [x, self.constant(axes)], shape=shape, **attributes)

    def unsqueeze(self, x, axis):
        return self.with_axes("Unsqueeze", x, [axis], (*x.shape[:axis], ONE, *x.shape[axis:]))

    def squeeze(self, x, axis):
        return self.with_axes("Squeeze", x, [axis], x.shape[:axis] + x.shape[axis + 1 :])

    def transpose(self, x, perm):
        return self.node("Transpose", [x], shape=[x.shape[axis] for axis in perm], perm=perm)

    def cast(self, x, dtype):
        return self.node("Cast", [x], dtype, to=code(dtype))

    def slice(self, x, axis, start, end, step=1):
        step = step if self.opset >= 10 else 1
        length = tuple(len(range(size)[start:end:step]) for size in x.shape[axis])
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        if self.opset < 10:
            return self.node("Slice", [x], shape=shape, starts=[start], ends=[end], axes=[axis])
        given = [start, end, axis - x.rank * (self.opset > 10 and self.chance(0.2)), step]
        return self.node("Slice", [x, *(self.constant([n]) for n in given[: 3 + (step != 1)])], shape=shape)

    def size(self, dim):
        """A vector that holds `dim`, measured in one of the ways that exporters use."""
        places = [(v, axis) for v in self.values for axis, size in enumerate(v.shape) if size == dim]
        if not places or (is_fixed(dim) and self.chance(0.8)):
            return self.constant([dim[0]]) if is_fixed(dim) else None
        x, axis = self.rng.choice(places)
        if self.opset >= 15 and self.chance(0.2):
            return self.node("Shape", [x], I64, [ONE], start=axis, end=axis + 1)
        shape = replace(self.node("Shape", [x], I64, [fixed(x.rank)]), rounded=False)
        if self.chance():
            return self.unsqueeze(self.node("Gather", [shape, self.constant(axis)], shape=()), 0)
        if self.chance():
            return self.cast(self.slice(self.cast(shape, I32), 0, axis, axis + 1), I64)
        return self.slice(shape, 0, axis, axis + 1)

    def join(self, parts):
        return self.node("Concat", parts, shape=[fixed(len(parts))], axis=0) if parts else self.constant([])

    def sizes(self, shape):
        return self.join([self.size(dim) for dim in shape])

    def reshape(self, x, groups):
        """`x` with one dim for the product of each group of dims."""
        shape = [product(group) for group in groups]
        literal = self.opset >= 14 and self.chance(0.3)
        inferred = self.rng.randrange(2 * len(shape) + 1) if all(product(shape)) else len(shape)
        self.model.avoids_empty |= literal and inferred < len(shape)
        parts = []
        for axis, (group, dim) in enumerate(zip(groups, shape, strict=True)):
            is_in_place = x.shape[axis : axis + 1] == (dim,)
            if axis == inferred or (is_in_place and not literal and self.chance()):
                parts.append(self.constant([-1 if axis == inferred else 0]))
                continue
            part = self.size(group[0])
            for factor in group[1:]:
                part = self.node("Mul", [part, self.size(factor)])
            parts.append(part)
            self.model.avoids_empty |= not (literal or is_in_place or (is_fixed(dim) and dim[0]))
        return self.node("Reshape", [x, self.join(parts)], shape=shape, **{"allowzero": 1} if literal else {})

    def pick(self, fits=lambda value: True):
        found = [value for value in self.values if fits(value)]
        return found[-1] if found and self.chance(0.6) else self.rng.choice(found or [None])

    def partner(self, x, choices=(-3, -2, -1, 0, 1, 2, 3), dtype=None):
        """A value or a constant that broadcasts with `x`."""
        dtype = dtype or x.dtype
        other = self.rng.choice([v for v in self.values if v.dtype == dtype] or [None])
        if other and broadcast(x.shape, other.shape) is not None and self.chance():
            return other
        return self.operand(x, choices if self.chance() else [self.rng.choice([0, 1])], dtype)

    def operand(self, x, choices, dtype=None):
        """A constant that broadcasts with `x`, and may widen it."""
        tail = (ONE, *x.shape)[self.rng.randint(0 if self.chance(0.2) else 1, x.rank + 1) :]
        sizes = [
            2 if d == ONE and self.chance(0.1) else d[0] if is_fixed(d) and self.chance() else 1 for d in tail
        ]
        return self.numbers(sizes, dtype or x.dtype, choices)

    def binary(self, op, a, b, dtype=None, **attributes):
        return self.node(op, [a, b], dtype, broadcast(a.shape, b.shape), **attributes)

    def grow(self, steps):
        for _ in range(steps):
            move, x = self.rng.choice(self.model.moves), self.pick()
            for _ in range(self.rng.choice([1, 1, 2])):
                x = move(self, x)
                if x is None or x.rank > 5 or product(x.shape)[0] > 50_000:
                    break
                self.values.append(x)

    def graph(self, inputs, outputs):
        def typed(value, shape=None):
            return helper.make_tensor_value_info(value.name, code(value.dtype), shape)

        given = [typed(value, [SYMBOLS.get(dim, dim[0]) for dim in value.shape]) for value in inputs]
        return helper.make_graph(self.nodes, self.name(), given, [*map(typed, outputs)], self.initializers)


class RandomModel:
    def __init__(self, seed, moves):
        self.rng, self.counter = random.Random(seed), count()
        self.opset = self.rng.choice([9, 10, 11, 12, 13, 14, 17, 18, 21, 23])
        self.moves = self.rng.sample(moves, self.rng.choice([3, 6, len(moves)]))
        self.avoids_empty = False
        """Set where a size of 0 has no agreed meaning, as in a computed Reshape target."""
        scope, dims = Scope(self), [*SYMBOLS, *SYMBOLS, ONE, ONE, *map(fixed, (2, 3, 4))]
        shapes = [
            tuple(self.rng.choices(dims, k=self.rng.choice([0, 1, 2, 2, 3, 3, 4, 4]))) for _ in range(2)
        ]
        dtypes = [self.rng.choice([F32, F32, F64, I32, I64, U8, BOOL]), self.rng.choice([F32, F32, F32, I64])]
        self.inputs = [Var(scope.name(), *kind) for kind in zip(dtypes, shapes, strict=True)]
        scope.values += self.inputs
        scope.grow(self.rng.randint(2, 14))
        outputs = dict.fromkeys([scope.values[-1], *self.rng.choices(scope.values, k=self.rng.randint(0, 3))])
        outputs = [scope.node("Identity", [value]) if value in self.inputs else value for value in outputs]
        opsets = [helper.make_opsetid("", self.opset)]
        self.proto = helper.make_model(scope.graph(self.inputs, outputs), opset_imports=opsets, ir_version=10)

    def accepted_feeds(self):
        """The inputs that the model runs on."""
        with suppress(*REFUSALS):
            runner = session(self.proto)
            for feed in self.feeds():
                with suppress(*REFUSALS):
                    runner.run(None, feed)
                    yield feed

    def feeds(self):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        settings = [(2, 3), (1, 1), (1, 4), (5, 1), (3, 3), *([] if self.avoids_empty else [(0, 2), (3, 0)])]
        for setting in settings:
            sizes = dict(zip(SYMBOLS, setting, strict=True))
            drawn = (rng.integers(-6, 7, [sizes.get(dim, dim[0]) for dim in v.shape]) for v in self.inputs)
            yield {
                v.name: np.asarray(
                    array / 2 if v.is_float else array > 0 if v.dtype == BOOL else array
                ).astype(v.dtype)
                for v, array in zip(self.inputs, drawn, strict=True)
            }
