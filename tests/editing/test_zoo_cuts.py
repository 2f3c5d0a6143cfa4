"""Published models, cut in two and chained again in a trace, judged by onnxruntime against their files."""

import onnx
import pytest

import ingest
from tests.support import judge, zoo
from tests.support.edits import crossing, in_a_trace, names
from tests.support.models import exported

pytestmark = pytest.mark.zoo


def size(graph):
    return sum(1 for _ in graph.walk())


def halved_and_chained(graph):
    """The cut is at every value that crosses the middle, such as a residual or an attention mask."""
    middle = crossing(graph, len(graph.nodes) // 2)
    head, tail = graph.cut(outputs=middle), graph.cut(inputs=middle)
    assert size(head) + size(tail) == size(graph)
    assert min(size(head), size(tail)) > 0.4 * size(graph)

    def chain(**inputs):
        passed = head(*(inputs[name] for name in names(head.inputs)))
        return tail(*passed) if len(middle) > 1 else tail(passed)

    return in_a_trace(graph, chain)


def assert_runs_like_the_file(name, graph, feeds):
    original = judge.session(onnx.load(zoo.path(name)))
    chained = judge.session(exported(graph))
    outputs = [output.name for output in original.get_outputs()]
    for feed in feeds:
        assert judge.agree(original.run(outputs, feed), chained.run(outputs, feed), zoo.tolerance(name))


@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name != "silero-vad"])
def test_the_chained_halves_give_the_originals_outputs(name):
    assert_runs_like_the_file(name, halved_and_chained(ingest.parse(zoo.path(name))), zoo.feeds(name))


@pytest.mark.parametrize("feed", zoo.feeds("silero-vad"), ids=lambda feed: str(feed["sr"]))
def test_a_model_that_is_one_if_is_cut_in_the_branch_that_a_trace_chooses(feed):
    """Silero has a network for each sample rate, and a cut cannot enter a subgraph."""
    whole = ingest.parse(zoo.path("silero-vad"))
    branch = in_a_trace(whole, lambda sr, **inputs: whole(sr=feed["sr"], **inputs))
    assert len(branch.nodes) > size(whole) / 3
    assert_runs_like_the_file("silero-vad", halved_and_chained(branch), [feed])
