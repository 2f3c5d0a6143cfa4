import random

import pytest

from ingest.buffers import regrouped


@pytest.mark.parametrize("seed", range(20))
def test_regrouping_keeps_the_bytes_of_chunks_that_share_one_buffer(seed):
    chance = random.Random(seed)
    pieces = [chance.randbytes(chance.choice([0, 1, 7, 8, 9, 30])) for _ in range(chance.randrange(12))]
    buffer, whole = memoryview(bytearray(30)), b"".join(pieces)

    def chunks():
        for piece in pieces:
            buffer[: len(piece)] = piece
            yield buffer[: len(piece)]

    assert list(regrouped(chunks(), 8)) == [whole[start : start + 8] for start in range(0, len(whole), 8)]
