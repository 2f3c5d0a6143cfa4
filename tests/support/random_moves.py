"""The ways in which a random graph grows. Each takes a value, and gives a new one or None."""

from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from tests.support.random_graphs import (
    BOOL,
    END,
    F32,
    F64,
    I32,
    I64,
    ONE,
    U8,
    Scope,
    Var,
    broadcast,
    fixed,
    is_fixed,
    product,
)


def is_signed(x):
    return x.dtype in (F32, F64, I32, I64)


def unary(g, x):
    if not is_signed(x):
        return g.node("Not" if x.dtype == BOOL else "Identity", [x])
    if x.dtype == F32 and g.chance(0.2):
        return g.node(g.rng.choice(["Tanh", "Sigmoid"]), [x], rounded=True)
    steps = ["Sign", *(["Floor", "Ceil", *["Round"] * (g.opset >= 11)] if x.dtype == F32 else [])]
    return g.node(g.rng.choice(["Neg", "Abs", *["Relu"] * (x.dtype == F32), *steps * (not x.rounded)]), [x])


def arithmetic(g, x):
    if not is_signed(x):
        return logic(g, x) if x.dtype == BOOL else None
    op = g.rng.choice(["Add", "Sub", "Mul", "Div", "Min", "Max", "Pow", "Mod"])
    if op == "Div" or (op == "Mod" and not x.is_float and g.opset >= 10):
        return g.binary(op, x, g.operand(x, g.rng.choice([[1], [-2, 1, 2, 4]])))
    if op == "Pow" and x.dtype == F32:
        return g.binary(op, x, g.operand(x, [g.rng.choice([1, 2])]))
    if op in ("Pow", "Mod") or (op in ("Min", "Max") and x.dtype != F32):
        return None
    pair = [x, g.partner(x)]
    g.rng.shuffle(pair)
    return g.binary(op, *pair)


def logic(g, x):
    if x.dtype == BOOL:
        return g.binary(g.rng.choice(["And", "Or", "Xor"]), x, g.partner(x))
    if not is_signed(x) or (g.opset < 11 and x.dtype != F32) or (other := g.partner(x)).rounded or x.rounded:
        return None
    return g.binary(g.rng.choice(["Less", "Greater", *["Equal"] * (g.opset >= 11)]), x, other, BOOL)


def where(g, x):
    condition, other = g.partner(x, dtype=BOOL), g.partner(x)
    if x.dtype not in (F32, I64) or (shape := broadcast(x.shape, condition.shape, other.shape)) is None:
        return None
    condition = g.node("Not", [condition]) if g.chance(0.3) else condition
    return g.node("Where", [condition, *g.rng.sample([x, other], 2)], x.dtype, shape)


def cast(g, x):
    if x.rounded:
        return g.cast(x, g.rng.choice([F32, F64]))
    # A float beyond an integer type has no defined result.
    return g.cast(x, g.rng.choice([F32, F64, I32, I64, BOOL, *[U8] * (not x.is_float)]))


def transpose(g, x):
    if g.chance(0.15):
        return g.node("Transpose", [x], shape=x.shape[::-1])
    return g.transpose(x, g.rng.sample(range(x.rank), x.rank)) if x.rank else None


def view(g, x):
    ones, axis = [axis for axis, dim in enumerate(x.shape) if dim == ONE], g.rng.randint(0, x.rank)
    match g.rng.randrange(6):
        case 0 if ones:
            return g.squeeze(x, g.rng.choice(ones))
        case 1 if x.rank:
            return g.node("Flatten", [x], shape=[product(x.shape[:axis]), product(x.shape[axis:])], axis=axis)
        case 2:
            return g.unsqueeze(x, axis)
        case 3 if ones:
            return transpose(g, x)
    g.values.append(x)
    factors = [f for dim in x.shape for f in ([fixed(2)] * 2 if dim == fixed(4) else [dim])]
    factors = [dim for dim in factors if dim != ONE or g.chance()]
    if g.chance(0.3):
        factors.insert(g.rng.randint(0, len(factors)), ONE)
    if g.chance(0.2):
        g.rng.shuffle(factors)
    groups = []
    for dim in factors:
        groups[-1:] = [[*groups[-1], dim]] if groups and g.chance(0.25) else [*groups[-1:], [dim]]
    return g.reshape(x, groups)


def slicing(g, x):
    if not x.rank:
        return None
    axis = g.rng.randrange(x.rank)
    if g.chance(0.25) and all(x.shape[axis]):
        start = g.rng.choice([0, -1, min(1, min(x.shape[axis]) - 1)])
        return g.squeeze(g.slice(x, axis, start, start + 1 or END), axis)
    if g.chance(0.15):
        return g.slice(x, axis, -1, -END, -1)
    start, end = (
        g.rng.choice([0, 0, 0, 1, 2, -1, -2]),
        g.rng.choice([END, END, (1 << 31) - 1, 1000, 1, 3, -1]),
    )
    cut = g.slice(x, axis, start, end, g.rng.choice([1, 1, 1, 2]))
    # A length that is constant only for long inputs would pass for static here.
    return cut if is_fixed(x.shape[axis]) or not is_fixed(cut.shape[axis]) else None


def gather(g, x):
    if not x.rank or not min(x.shape[axis := g.rng.randrange(x.rank)]):
        return None
    before, after, length = x.shape[:axis], x.shape[axis + 1 :], x.shape[axis]
    if g.chance():
        picked = g.node("Gather", [x, g.constant(g.rng.choice([0, -1]))], shape=before + after, axis=axis)
        return g.unsqueeze(picked, g.rng.choice([axis, 0])) if g.chance() else picked
    indices = list(range(length[0] if is_fixed(length) else 1))[:: g.rng.choice([1, -1])]
    return g.node("Gather", [x, g.constant(indices)], shape=(*before, fixed(len(indices)), *after), axis=axis)


def concat(g, x):
    if not x.rank:
        return None
    axis = g.rng.randrange(x.rank)

    def across(value):
        return value.dtype, value.rank, value.shape[:axis], value.shape[axis + 1 :]

    parts = [x, *(g.pick(lambda v: across(v) == across(x)) or x for _ in range(g.rng.randrange(3)))]
    parts += [g.slice(x, axis, 0, 0)] * g.chance(0.2)
    length = tuple(sum(part.shape[axis][point] for part in parts) for point in (0, 1))
    return g.node("Concat", parts, shape=(*x.shape[:axis], length, *x.shape[axis + 1 :]), axis=axis)


def expand(g, x):
    like = g.pick(lambda value: broadcast(value.shape, x.shape) is not None) or x
    if g.chance(0.3) and is_signed(x):
        fill = numpy_helper.from_array(np.array([g.rng.choice([0, 1, 2])], x.dtype))
        filled = g.node("ConstantOfShape", [g.sizes(like.shape)], x.dtype, like.shape, value=fill)
        return g.binary(g.rng.choice(["Add", "Mul"]), x, filled)
    wide = g.node("Expand", [x, g.sizes(like.shape)], shape=broadcast(x.shape, like.shape))
    return g.binary("Sub", wide, like) if like.dtype == x.dtype and is_signed(x) and g.chance() else wide


def harmless(g, x):
    """Nodes that change nothing, and their near misses."""
    if x.dtype != F32 or not x.rank:
        return g.node("Identity", [x])
    extra = int(g.chance(0.3))
    match g.rng.randrange(6):
        case 0:
            return g.node("Dropout", [x], more=[g.name()] * extra)
        case 1:
            repeats = g.constant([1 + extra] + [1] * (x.rank - 1))
            return g.node("Tile", [x, repeats], shape=(product([x.shape[0], fixed(1 + extra)]), *x.shape[1:]))
        case 2:
            pads = [0] * 2 * x.rank
            pads[0], pads[x.rank] = extra, -extra
            return g.node("Pad", [x, g.constant(pads)]) if g.opset >= 11 else g.node("Pad", [x], pads=pads)
        case 3 if g.opset >= 11:
            bounds = (-1, 2) if extra else (-np.inf, np.inf)
            return g.node("Clip", [x, *(g.constant(bound, F32) for bound in bounds)])
        case 4 if g.opset >= 15:
            return g.node("CastLike", [x, g.constant(0, dtype := F64 if extra else F32)], dtype)
    return g.node(g.rng.choice(["Sum", "Mean", "Max"]), [x] * (1 + extra))


def reduce(g, x):
    if not x.rank or x.dtype not in (F32, I32):
        return None
    axis, keeps = g.rng.randrange(x.rank), int(g.chance(0.7))
    op, shape = (
        g.rng.choice(["ReduceSum", "ReduceMax"]),
        (*x.shape[:axis], *[ONE] * keeps, *x.shape[axis + 1 :]),
    )
    if op == "ReduceMax":  # of nothing, it is -inf in some opsets and an error in others
        g.model.avoids_empty = True
    return (
        g.with_axes(op, x, [axis], shape, 13 if op == "ReduceSum" else 18, keepdims=keeps)
        if min(x.shape[axis])
        else None
    )


def measure(g, x):
    """Sizes as data, and arithmetic on them."""
    if not x.rank:
        return None
    size = g.size(dim := g.rng.choice(x.shape))
    if g.opset >= 11 and g.chance(0.3):
        return g.node("Range", [g.constant(0), g.squeeze(size, 0), g.constant(1)], shape=[dim])
    return replace(g.sizes(x.shape) if g.chance() else size, rounded=False)


def count_twice(g, x):
    """A sum over two NonZeros, whose sizes are equal only once the two are merged."""
    if not x.rank or x.rounded or x.dtype not in (F32, I64, BOOL) or g.opset < 9:
        return None
    found = [g.node("Abs", [g.node("NonZero", [x], I64)]), g.node("Neg", [g.node("NonZero", [x], I64)])]
    return g.node("Size", [g.node("Concat", found, axis=1)], shape=())


def repeat(g, x):
    """The node that made `x` once more, and the two results together."""
    if (
        not g.nodes
        or g.nodes[-1].output[:] != [x.name]
        or not is_signed(x)
        or g.nodes[-1].op_type in ("If", "Loop")
    ):
        return None
    twin, again = type(g.nodes[-1])(), replace(x, name=g.name())
    twin.CopyFrom(g.nodes[-1])
    twin.output[0] = again.name
    g.nodes.append(twin)
    g.values.append(again)
    return g.binary("Add", x, again)


def softmax(g, x):
    fits = x.rank and x.dtype == F32 and not x.rounded
    return g.node("Softmax", [x], rounded=True, axis=g.rng.randrange(x.rank)) if fits else None


def linear(g, x):
    if not x.rank or not is_fixed(x.shape[-1]) or not is_signed(x) or not x.shape[-1][0]:
        return None
    sizes = [x.shape[-1][0], features := g.rng.choice([1, 2, 3, 100])]
    shape, is_turned = (*x.shape[:-1], fixed(features)), g.chance(0.3)
    weight = g.numbers(sizes[:: -1 if is_turned else 1], x.dtype)
    bias = g.numbers(g.rng.choice([[features], [features], [1, features], [1], []]), x.dtype)
    if x.rank == 2 and x.dtype == F32 and g.chance():
        scales = {name: g.rng.choice([1.0, 1.0, 1.0, 0.5]) for name in ("alpha", "beta")}
        inputs = [x, weight, *[bias] * (g.opset < 11 or g.chance())]
        y = g.node("Gemm", inputs, shape=shape, transB=int(is_turned), **scales)
    else:
        y = g.node("MatMul", [x, g.transpose(weight, [1, 0]) if is_turned else weight], shape=shape)
    g.values += [y] * g.chance(0.3)
    return g.binary("Add", *g.rng.sample([y, bias], 2))


def attention(g, x):
    if x.rank not in (3, 4) or x.dtype != F32 or x.rounded:
        return None

    def seen(value):
        g.values += [value] * g.chance(0.05)
        return value

    def scaled(value):
        while g.chance(0.3):
            value = seen(
                g.binary(g.rng.choice(["Mul", "Div"]), value, g.constant(g.rng.choice([0.5, 3, -1]), F32))
            )
        return value

    *lead, rows, columns = range(x.rank)
    k, v = (
        g.pick(lambda value: (value.dtype, value.shape, value.rounded) == (F32, x.shape, False)) or x
        for _ in range(2)
    )
    if g.chance():
        perm = g.rng.sample(range(x.rank), x.rank)
        k = g.node("Neg", [g.transpose(k, perm)])
        turned = g.transpose(k, [perm.index(axis) for axis in (*lead, columns, rows)])
    else:
        turned = g.transpose(scaled(k), [*lead, columns, rows])
    turned = scaled(seen(g.node("Abs", [turned]) if g.chance(0.2) else turned))
    scores = scaled(seen(g.node("MatMul", [scaled(x), turned], shape=(*x.shape[:-1], x.shape[-2]))))
    mask = g.node("Expand", [g.operand(scores, [0, 1]), g.sizes(scores.shape[-1:])], shape=scores.shape[-1:])
    if g.chance(0.3):
        pair = g.rng.sample([scores, g.constant(-np.inf, F32)], 2)
        scores = g.node("Where", [g.cast(mask, BOOL), *pair], F32, scores.shape)
        weights = seen(g.node("Softmax", [scores], rounded=True, axis=-1 if g.opset >= 11 else columns))
        weights = g.node(
            "Where", [g.node("IsNaN", [weights], BOOL), g.constant(0, F32), weights], F32, scores.shape
        )
    else:
        scores = g.binary("Add", *g.rng.sample([scores, mask], 2)) if g.chance() else scores
        weights = seen(g.node("Softmax", [scores], rounded=True, axis=g.rng.choice([columns] * 5 + [rows])))
    return g.node("MatMul", [weights, v], shape=x.shape)


def convolution(g, x):
    if x.rank not in (3, 4) or x.dtype != F32 or not is_fixed(x.shape[1]) or not all(product(x.shape)):
        return None
    channels, spatial, op = x.shape[1][0], x.rank - 2, g.rng.choice(["Conv", "ConvTranspose"])
    group, kernel = g.rng.choice([1, channels]), g.rng.choice([1, 3])
    filters = group * g.rng.choice([1, 2])
    sizes = [filters, channels // group] if op == "Conv" else [channels, filters // group]
    inputs = [x, g.numbers(sizes + [kernel] * spatial, F32), *[g.numbers([filters], F32)] * g.chance()]
    shape = (x.shape[0], fixed(filters), *x.shape[2:])
    y = g.node(op, inputs, shape=shape, rounded=True, group=group, pads=[kernel // 2] * 2 * spatial)
    while g.chance(0.7):
        g.values += [y] * g.chance(0.2)
        if g.chance(0.3):
            y = g.node(
                "BatchNormalization", [y, *(g.numbers([y.shape[1][0]], F32, [1, 2, 3]) for _ in range(4))]
            )
        else:
            pair = [y, g.numbers(g.rng.choice([[], [1], [filters, *[1] * spatial]]), F32, [-2, 1, 3])]
            op = g.rng.choice(["Add", "Sub", "Mul", "Div"])
            y = g.binary(op, *(pair if op == "Div" else g.rng.sample(pair, 2)))
    return y


def _body(g, x, *inputs):
    """A subgraph's scope, and a value in it with the type of `x`."""
    inner = Scope(g.model, [*g.values, x, *inputs], g.depth + 1)
    inner.grow(g.rng.randint(0, 4))
    result = [value for value in inner.values if (value.dtype, value.shape) == (x.dtype, x.shape)][-1]
    return inner, inner.node("Identity", [result]) if result in (*g.values, x, *inputs) else result


def branch(g, x):
    if g.depth > 1:
        return None
    if x.rank and g.chance():
        condition = g.binary("Equal", g.size(x.shape[0]), g.constant(g.rng.choice([1, 2, 3])), BOOL)
    else:
        condition = g.pick(lambda value: (value.dtype, value.shape) == (BOOL, ())) or g.constant(
            g.chance(), BOOL
        )
    bodies = {name: _body(g, x) for name in ("then_branch", "else_branch")}
    graphs = {name: inner.graph([], [result]) for name, (inner, result) in bodies.items()}
    chosen = g.node("If", [condition], x.dtype, x.shape, **graphs)
    return replace(chosen, rounded=any(result.rounded for _, result in bodies.values()))


def loop(g, x):
    if g.depth > 1:
        return None
    trip, going = Var(g.name(), I64, ()), Var(g.name(), BOOL, ())
    carried = replace(x, name=g.name(), rounded=x.is_float)
    inner, result = _body(g, x, trip, carried)
    body = inner.graph([trip, going, carried], [inner.node("Identity", [going]), result])
    body.input[2].type.tensor_type.ClearField("shape")
    inputs = [g.constant(g.rng.randint(0, 2)), g.constant(True, BOOL), x]
    return g.node("Loop", inputs, x.dtype, x.shape, x.is_float, body=body)


MOVES = [
    *(unary, arithmetic, arithmetic, logic, where, cast, transpose, view, view, slicing, gather, concat),
    *(expand, harmless, reduce, measure, repeat, softmax, linear, attention, convolution, branch, loop),
    count_twice,
]
