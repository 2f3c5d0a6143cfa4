"""The codec of deltas gives every bit pattern back."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ingest.tensor_store.planes import decode, encode

ELEMENTS = [kind + width for kind in "fi" for width in "1248"]


def check(block, base, element):
    count = 8 * -(-len(block) // (8 * int(element[1])))
    chunks = encode(block, base, element, count)
    assert decode(chunks, base, element, count)[: len(block)] == block
    return sum(map(len, chunks))


@pytest.mark.parametrize("element", ["f1", "i1"])
def test_every_byte_against_every_other(element):
    pairs = np.arange(1 << 16, dtype="<u2").view(np.uint8)
    check(pairs[::2].tobytes(), pairs[1::2].tobytes(), element)


@pytest.mark.parametrize("element", ["f2", "i2"])
def test_every_pattern_of_16_bits(element):
    patterns = np.arange(1 << 16, dtype="<u2")
    edges = [0, 1, 0x7BFF, 0x7C00, 0x7F80, 0x7FFF, 0x8000, 0x8001, 0xFC00, 0xFF80, 0xFFFF]
    bases = [np.full_like(patterns, edge) for edge in edges] + [
        np.roll(patterns, n) for n in (1, 255, 1 << 15)
    ]
    for base in [*bases, patterns[::-1], patterns[:0]]:
        check(patterns.tobytes(), base.tobytes(), element)


@pytest.mark.parametrize("element", ["f4", "i4", "f8", "i8"])
def test_each_edge_of_wide_numbers_against_every_other(element):
    bits = 8 * int(element[1])
    ones = {
        (1 << high) - (1 << low) for high in range(bits + 1) for low in (0, 1, 23, bits - 12) if low <= high
    }
    edges = np.array(sorted(ones | {1 << bit for bit in range(bits)}), f"<u{element[1]}")
    edges = np.concatenate([edges, ~edges])
    check(np.repeat(edges, len(edges)).tobytes(), np.tile(edges, len(edges)).tobytes(), element)


@given(st.binary(min_size=1), st.binary(), st.sampled_from(ELEMENTS))
def test_any_bytes_against_any_that_are_no_longer(block, base, element):
    check(block, base[: len(block)], element)


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("changed", [0, 1, 1000, 30_000])
def test_the_size_follows_the_change(element, changed):
    rng = np.random.default_rng(changed)
    block = bytearray(base := rng.bytes(1 << 18))
    for place in rng.integers(0, len(block), changed):
        block[place] ^= 1
    assert check(bytes(block), base, element) <= (changed and 400 + 8 * changed)


def test_floats_across_zero_and_a_power_of_two_are_close():
    block, base = (
        np.tile(np.float32(pair), 4096) for pair in ([0.0, 2.0], [-0.0, np.nextafter(2, 0, dtype="f")])
    )
    chunks = encode(block.tobytes(), base.tobytes(), "f4", len(block))
    assert [bool(chunk) for chunk in chunks] == [True, False, False, False]


@pytest.mark.parametrize("chunk", [b"\0", b"not zstd at all", encode(b"\1" * 999, b"", "i1", 1000)[0]])
def test_a_wrong_chunk_is_refused(chunk):
    with pytest.raises(ValueError):
        decode([chunk], b"", "i1", 8)
