"""Sequences, optionals and strings."""

import pytest

from tests.support.rows import Row, assert_agrees, assert_refused

PAIR = "float[N,A] a, float[N,B] b"
ZERO = "int64 zero = {0}, int64 one = {1}, int64 two = {2}"
ROWS = [
    Row(13, PAIR, "s = SequenceConstruct(a, a)\n y = ConcatFromSequence<axis=1>(s)"),
    Row(
        13,
        PAIR,
        "s = SequenceConstruct(a, a, a)\n t = SequenceErase(s)\n"
        "y = ConcatFromSequence<axis=-1, new_axis=1>(t)",
    ),
    Row(13, PAIR, "s = SequenceConstruct(a, b)\n y = ConcatFromSequence<axis=1>(s)", resolved=False),
    Row(13, PAIR, "e = SequenceEmpty()\n s = SequenceInsert(e, a)\n y = SequenceAt(s, zero)", ZERO),
    Row(
        13, PAIR, "s = SplitToSequence<axis=1, keepdims=0>(a)\n y = ConcatFromSequence<axis=0, new_axis=1>(s)"
    ),
    Row(13, PAIR, "s = SplitToSequence(a, two)\n y = ConcatFromSequence<axis=0>(s)", ZERO, resolved=False),
    Row(13, PAIR, "s = SplitToSequence<keepdims=0>(a, one)\n y = SequenceAt(s, zero)", ZERO),
    Row(13, "float[6,N] a", "s = SplitToSequence(a, two)\n y = SequenceAt(s, one)", ZERO),
    Row(13, PAIR, "s = SplitToSequence(a, two)\n n = SequenceLength(s)\n y = Range(zero, n, one)", ZERO),
    Row(18, PAIR, "o = Optional(a)\n y = OptionalGetElement(o)"),
    Row(18, PAIR, "o = Optional<type=float[2]>()\n y = OptionalHasElement(o)"),
    Row(20, "string[N,1] a, string[M] b", "y = StringConcat(a, b)"),
    Row(20, "string[N] a", "y, n = StringSplit(a)", resolved=False),
    Row(10, "string[N] a", 'y = StringNormalizer<locale="C">(a)'),
    Row(10, "string[1,N] a", 'y = StringNormalizer<locale="C", stopwords=["0"]>(a)', resolved=False),
    *(
        Row(
            9,
            f"int64[{shape}] a",
            'y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0, '
            "ngram_counts=[0], ngram_indexes=[0,4], pool_int64s=[0,1]>(a)",
        )
        for shape in ("N", "B,N")
    ),
]
INVALID = [
    (Row(13, "float[2] a, int64[2] b", "y = SequenceConstruct(a, b)"), "one dtype"),
    (Row(13, PAIR, "y = SplitToSequence(a, zero)", ZERO), "split must be positive"),
    (Row(18, PAIR, "y = Optional()"), "an input or a type"),
]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_types_and_exports_agree_with_onnxruntime(row):
    assert_agrees(row)


@pytest.mark.parametrize(("row", "problem"), INVALID, ids=str)
def test_a_node_that_cannot_run_is_refused(row, problem):
    assert_refused(row, problem)


def test_two_elements_of_a_ragged_sequence_share_no_size():
    body = """s = SequenceConstruct(a, b)
        p = SequenceAt(s, zero)
        q = SequenceAt(s, one)
        y = Concat<axis=1>(p, q)"""
    first, second = Row(13, PAIR, body, ZERO).graph().nodes[-1].inputs
    assert first.shape[0] == second.shape[0]
    assert first.shape[1] != second.shape[1]
