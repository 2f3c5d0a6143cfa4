"""The algebra of dims against plain integers, on seeded random expressions."""

import itertools
import math
import operator
import pickle
import random
from functools import cache

import pytest

from ingest.ir import Expr, dims
from ingest.ir.expr import bounds, render

A, B, C = map(dims.symbol, "abc")
POINTS = [
    dict(zip("abc", sizes, strict=True))
    for sizes in [*itertools.product((0, 1, 2), repeat=3), (3, 7, 4), (12, 1, 5), (5, 5, 0), (97, 64, 1000)]
]


def plain_broadcast(*sizes):
    if min(sizes) < 0 or len(set(sizes) - {1}) > 1:
        raise ValueError
    return next((size for size in sizes if size != 1), 1)


def plain_ceiling(a, b):
    if b <= 0:
        raise ValueError
    return -(-a // b)


OPERATIONS = [
    *[(function, function) for function in (operator.add, operator.sub, operator.mul, operator.floordiv)] * 2,
    (operator.mod, operator.mod),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.broadcast, plain_broadcast),
    (dims.ceil_divide, plain_ceiling),
    (dims.truncate_divide, lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)),
    (dims.less, lambda a, b: int(a < b)),
    (dims.equal, lambda a, b: int(a == b)),
]


def defined(function, *operands):
    try:
        return None if None in operands else function(*operands)
    except (ZeroDivisionError, ValueError):
        return None


@cache
def samples(seed):
    """Dims, each with what plain integers give at every point: None where they give nothing."""
    rng = random.Random(seed)
    numbers = [(n, [n] * len(POINTS)) for n in (-3, -1, 0, 1, 1, 2, 2, 3, 4, 6, 8)]
    pool = [(dims.symbol(name), [point[name] for point in POINTS]) for name in "abc"]
    while len(pool) < 150:
        symbolic, plain = rng.choice(OPERATIONS)
        operands = [rng.choice(pool[: rng.choice((3, 20, None))]), rng.choice(rng.choice((pool, numbers)))]
        (a, lefts), (b, rights) = operands[:: rng.choice((1, 1, -1))]
        values = [defined(plain, x, y) for x, y in zip(lefts, rights, strict=True)]
        if set(values) == {None} or (dim := symbolic(a, b)) is None:
            continue
        if isinstance(dim, int):
            assert set(values) <= {dim, None}, (symbolic, a, b)
        elif dim.size <= 24:
            pool.append((dim, values))
    return pool


def facts(seed):
    for dim, values in samples(seed):
        yield from ((dim, point, v) for point, v in zip(POINTS, values, strict=True) if v is not None)


seeded = pytest.mark.parametrize("seed", range(10))


@seeded
def test_evaluation_gives_what_integers_give(seed):
    for dim, point, value in facts(seed):
        assert dims.evaluate(dim, point) == value, (dim, point)


@seeded
def test_sizes_can_be_given_one_at_a_time(seed):
    for dim, point, value in itertools.islice(facts(seed), 0, None, 5):
        assert dims.evaluate(dims.evaluate(dim, {"a": point["a"]}), point) == value, (dim, point)


@seeded
def test_bounds_hold(seed):
    for dim, point, value in facts(seed):
        assert dim.low <= value <= dim.high, (dim, point)


@seeded
@pytest.mark.parametrize("bracket_names", [False, True])
def test_the_text_is_python(seed, bracket_names):
    programs = {
        dim: compile(render(dim, bracket_names=bracket_names), "", "eval") for dim, _ in samples(seed)
    }
    for dim, point, value in facts(seed):
        assert eval(programs[dim], {"broadcast": plain_broadcast}, point) == value, (dim, point)


@seeded
def test_what_is_proven_is_true(seed):
    rng, proven = random.Random(seed), 0
    for _ in range(600):
        (a, lefts), (b, rights) = rng.sample(samples(seed), 2)
        pairs = [pair for pair in zip(lefts, rights, strict=True) if None not in pair]
        if dims.at_most(a, b):
            proven += 1
            assert all(x <= y for x, y in pairs), (a, b)
        if dims.differ(a, b):
            assert all(x != y for x, y in pairs), (a, b)
    assert proven > 20


@seeded
def test_a_pickled_dim_is_the_same_object(seed):
    for dim, _ in samples(seed):
        assert pickle.loads(pickle.dumps(dim)) is dim


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (A + B - A, B),
        ((A + 1) * (A - 1), A * A - 1),
        ((A * B * 12) // (B * 4), 3 * A),
        ((A * B) // (A * C), B // C),
        ((A * B + A) // (B + 1), A),
        (((A + 1) // 2 + 1) // 2, (A + 3) // 4),
        ((4 * A + 6) % 2, 0),
        (A % 8 % 4, A % 4),
        ((A + (7 - A % 7) % 7) % 7, 0),
        (dims.minimum(A, A + 1), A),
        (dims.maximum(A // 2, A), A),
        (dims.maximum(dims.minimum(A, 512), 0), dims.minimum(A, 512)),
        (dims.maximum(dims.maximum(A - 1, 0) - 1, 0), dims.maximum(A - 2, 0)),
        (dims.maximum(dims.maximum(A - 2, 0) // 2 - 1, 0), dims.maximum(A // 2 - 2, 0)),
        (dims.maximum(A - dims.minimum(A, 3) - 1, 0), dims.maximum(A - 4, 0)),
        (dims.broadcast(A, dims.minimum(A, 512)), A),
        (dims.broadcast(dims.broadcast(A, B), A), dims.broadcast(B, A)),
        (dims.broadcast(2 * A, B), 2 * A),
        (dims.broadcast(A, 0), 0),
        (dims.equal(A * B, -1), 0),
        (dims.less(A, A + B + 1), 1),
        (dims.truncate_divide(A, -2), -(A // 2)),
    ],
    ids=str,
)
def test_equal_forms_are_one(found, expected):
    assert found == expected


def test_either_of_two_symbols_may_be_the_one_that_broadcasts():
    assert dims.broadcast(A, B) not in (A, B)
    with pytest.raises(ValueError, match="2 and 3"):
        dims.broadcast(2, 3)


def test_unknowns_equal_nothing_else():
    one, other = dims.unknown(), dims.unknown()
    assert isinstance(one - other, Expr)
    assert dims.is_provisional(one + A)
    assert not dims.is_resolved(one + A)
    assert dims.is_resolved(one + A - one)


def test_a_product_of_many_sums_stays_small():
    symbols = [dims.symbol(f"s{index}") for index in range(30)]
    product = dims.product(symbol + 1 for symbol in symbols)
    assert product.size < 500
    assert dims.evaluate(product, {str(symbol): 1 for symbol in symbols}) == 2**30


def test_hundreds_of_sizes_combine():
    sizes = {f"s{index}": index % 2 for index in range(300)}
    for combine, expected in ((dims.broadcast, 0), (dims.minimum, 0), (dims.maximum, 1)):
        assert dims.evaluate(combine(*map(dims.symbol, sizes)), sizes) == expected


def test_huge_coefficients_keep_their_bounds():
    assert bounds(A * 10**400 - 10**400) == (-math.inf, math.inf)
    assert dims.at_most(0, (A * 10**400 + 1) // 10**399)


def test_a_name_that_reads_as_arithmetic_is_bracketed():
    odd = dims.symbol("past + 1")
    assert (str(odd), str(2 * odd)) == ("past + 1", "2 * (past + 1)")
