"""The blocking resumable reader, against scripted responses."""

from contextlib import contextmanager

import pytest

from ingest.errors import Code, IngestError
from ingest.net import retry
from ingest.net.resume import Body, read_resumably
from ingest.net.retry import Backoff, TransientError

BREAK = TransientError("the connection broke off")


def body(*chunks, start=0, size=6, version="1"):
    return Body(chunks, start, size, version)


def read(monkeypatch, responses):
    """The bytes that are read, and the offset of each request."""
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0)
    offsets = []

    def raised(item):
        if isinstance(item, Exception):
            raise item
        return item

    @contextmanager
    def open_at(offset):
        offsets.append(offset)
        found = raised(responses[len(offsets) - 1])
        yield found and found._replace(chunks=map(raised, found.chunks))

    chunks = read_resumably(open_at, Backoff("it", Code.UNAVAILABLE))
    return chunks and b"".join(chunks), offsets


READS = {
    "absent": ([BREAK, None], None, [0, 0]),
    "removed before a byte came": ([body(BREAK), None], None, [0, 0]),
    "empty": ([body(size=0)], b"", [0]),
    "broken": ([body(b"ab", BREAK), BREAK, body(b"cd", b"ef", start=2)], b"abcdef", [0, 2, 2]),
    "short": ([body(b"ab"), body(b"cdef", start=2)], b"abcdef", [0, 2]),
    "no ranges": ([body(b"abc", BREAK), body(b"ab", b"cd", b"ef")], b"abcdef", [0, 3]),
    "no size": ([body(b"ab", BREAK, size=None), body(b"c", start=2, size=None)], b"abc", [0, 2]),
    "changed before a byte came": ([body(BREAK), body(b"xy", size=2, version="2")], b"xy", [0, 0]),
    "more breaks than tries": ([body(b"a", start=n) for n in range(6)], b"aaaaaa", [*range(6)]),
}


@pytest.mark.parametrize(("responses", "content", "offsets"), READS.values(), ids=READS)
def test_each_byte_comes_once(monkeypatch, responses, content, offsets):
    assert read(monkeypatch, responses) == (content, offsets)


FAILURES = {
    "removed": ([body(b"ab", BREAK), None], "damaged", "removed"),
    "changed": ([body(b"ab", BREAK), body(b"cdef", start=2, version="2")], "unavailable", "changed"),
    "resized": ([body(b"ab", BREAK), body(b"c", start=2, size=3)], "unavailable", "changed"),
    "no version": ([body(b"ab", BREAK, version=None)], "unavailable", "cannot resume"),
    "too long": ([body(b"abcdefg")], "unavailable", "wrong length"),
    "no progress": ([body(b"ab", BREAK)] * 5, "unavailable", "5 tries.*after 2 of 6 bytes"),
}


@pytest.mark.parametrize(("responses", "code", "words"), FAILURES.values(), ids=FAILURES)
def test_a_read_that_cannot_be_finished_fails(monkeypatch, responses, code, words):
    with pytest.raises(IngestError, match=words) as caught:
        read(monkeypatch, responses)
    assert caught.value.code == code
