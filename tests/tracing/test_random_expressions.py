"""Random programs over random dtypes give what NumPy gives. `TEST_EXPRESSIONS=20000` runs more of them.

The inputs are small multiples of 1/4, and each step of a program is kept only if NumPy's result is such a
multiple too, or is not finite. So no step magnifies a rounding error. Steps that round come last.
"""

# ruff: noqa: E501

import os
import random
import re

import numpy as np
import pytest

import ingest
from tests.support.tracing import assert_like_numpy, function_of, in_numpy

BATCHES = 10
EXPRESSIONS = int(os.environ.get("TEST_EXPRESSIONS", 300))
DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "float16",
    "float32",
    "float64",
]
SHAPES = [(3, 4), (3, 4), (4,), (3, 1), (2, 3, 4), (4, 4), (1,), (0, 4)]
LIMITS = "may share memory|numpy.where: Python integer .* out of bounds|would repeat the list"
"""The documented reasons to refuse a program that NumPy runs."""

# A and B are arrays, S is an array or a number, and the other capitals are drawn from CHOICES.
STEPS = """
A + S | S - A | A * S | A / S | S // A | A % S | A ** 2 | -A | abs(A) | ~A | A & S | S ^ A | A >> 1 | A < S | S >= A
A == S | A != S | np.maximum(A, S) | np.fmin(S, A) | np.sign(A) | np.rint(A) | np.floor(A) | np.isnan(A)
np.logical_or(A, S) | np.where(A, B, S) | np.where(A > 1, S, B) | np.clip(A, S, S) | A.astype(D) | np.nan_to_num(A)
A.sum(X, keepdims=K) | A.prod(X) | A.max(X, keepdims=K) | A.min(X) | A.any(X) | A.all(X, keepdims=K) | A.mean(X)
A.argmax(I) | A.argmin(I, keepdims=K) | A.cumsum(I) | np.diff(A, axis=I) | np.count_nonzero(A, X) | np.median(A, I)
np.nansum(A, X) | np.sort(A, I) | np.argsort(A, I, stable=True) | np.unique(A) | np.searchsorted(np.sort(A, None), B)
A.T | A.ravel() | A.reshape(A.shape[0], -1) | np.expand_dims(A, I) | np.flip(A, X) | np.moveaxis(A, I, I)
A[P] | A[P, P] | A[P, P, P] | A[A > 0] | np.take(A, [1, 0], I) | np.take_along_axis(A, A.argsort(I, stable=True), I)
np.concatenate([A, B], I) | np.stack([A, B], I) | np.array_split(A, 3, I)[1] | np.tile(A, (2, 1)) | A.repeat(2, I)
np.pad(A, (1, 2), M) | np.roll(A, 2, I) | np.tril(A) | np.diagonal(A) | np.full_like(A, 3) | np.isin(A, B)
A @ B.T | np.dot(A, B) | np.outer(A, B) | np.einsum('...i,...i', A, B) | np.einsum('ij,kj->ki', A, B)
A += S | A *= S | A[P] = S | A[P, P] = S | A[A > 1] = 0 | A[P] -= S
"""
LAST_STEPS = """
np.exp(A) | np.log(A) | np.sqrt(A) | np.tanh(A) | np.arctan2(A, S) | np.hypot(A, S) | np.log1p(A) | A / S | A.mean(X)
A.var(X) | A.std(X, ddof=1) | np.linalg.norm(A, axis=I) | A * (B.shape[0] / 3) | abs(A) ** 0.3
"""
CHOICES = {
    "N": [
        "2",
        "-3",
        "0",
        "1",
        "0.5",
        "-1.25",
        "True",
        "np.float32(2)",
        "np.int16(3)",
        "[1, 2, 0, 4]",
        "a.shape[0]",
        "(b.size / 4)",
    ],
    "X": ["None", "0", "-1", "1", "(0, -1)", "()"],
    "I": ["0", "-1", "1", "-2"],
    "K": ["True", "False"],
    "P": [
        "0",
        "-1",
        ":",
        "1:",
        "::-1",
        "-2::-2",
        ":-5",
        "None",
        "...",
        "[0, -1]",
        "[[0], [1]]",
        ": a.shape[0] - 2",
    ],
    "D": ["bool", "np.float16", "np.float32", "np.float64"],
    "M": ["'constant'", "'edge'", "'reflect'", "'symmetric'", "'wrap'"],
}


def random_array(rng):
    numbers, dtype = np.random.default_rng(rng.getrandbits(32)), np.dtype(rng.choice(DTYPES))
    x = numbers.integers(0 if dtype.kind in "bu" else -8, 2 if dtype.kind == "b" else 9, rng.choice(SHAPES))
    if dtype.kind == "f":
        x = np.where(numbers.random(x.shape) < rng.choice([0, 0.2]), rng.choice([np.nan, np.inf]), x / 4)
    return x.astype(dtype)


def random_step(rng, templates, names):
    first = rng.choice(names[-1:] * 2 + names)

    def fill(match):
        letter = rng.choice("BN") if match[0] == "S" else match[0]
        return first if letter == "A" else rng.choice(CHOICES.get(letter, names))

    return re.sub(r"(?<![\w.])[A-Z]\b", fill, rng.choice(re.split(r" \| |\n", templates.strip())))


def is_exact(x):
    """Whether every float dtype holds it exactly, and it has no zero whose sign a runtime may lose."""
    if x.dtype.kind != "f":
        return True
    finite = x[np.isfinite(x)].astype(np.float64)
    return not np.any((abs(finite) > 32) | (finite % 0.25 != 0) | ((finite == 0) & np.signbit(finite)))


def random_program(rng, arrays):
    """Some steps that NumPy can run, and all that they made."""
    lines, names, steps = [], [*arrays], rng.randint(2, 6)
    while len(lines) < steps:
        rounds = len(lines) == steps - 1 and rng.random() < 0.3
        step = random_step(rng, LAST_STEPS if rounds else STEPS, names)
        is_write = re.search(r" [-+*]?= ", step)
        made = names if is_write else [*names, f"v{len(lines)}"]
        line = step if is_write else f"{made[-1]} = {step}"
        try:
            results = in_numpy(*function_of("; ".join([*lines, line, ", ".join(made)]), arrays))
        except (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError):
            continue
        if all(x.size < 2000 for x in results) and (rounds or all(map(is_exact, results))):
            lines, names = [*lines, line], made
    return "; ".join([*lines, ", ".join(names)])


@pytest.mark.parametrize("batch", range(BATCHES))
def test_a_random_program_gives_what_numpy_gives(batch):
    seeds, refused = range(batch, EXPRESSIONS, BATCHES), 0
    for seed in seeds:
        rng = random.Random(seed)
        arrays = {name: random_array(rng) for name in "abc"}
        source = random_program(rng, arrays)
        try:
            assert_like_numpy(*function_of(source, arrays), symbolic=rng.random() < 0.5)
        except Exception as error:
            if not (isinstance(error, ingest.IngestError) and re.search(LIMITS, error.message)):
                error.add_note(f"seed {seed}: {source}\n{arrays}")
                raise
            refused += 1
    assert refused <= len(seeds) / 10
