"""With `fold-into-conv`, published models keep their results and shrink as far as under any peer."""

import pytest

import ingest
from tests.support import zoo
from tests.support.models import exported

pytestmark = pytest.mark.zoo

FEWEST_NODES_OF_A_PEER = {
    "minilm": 454,
    "minilm-q8": 589,
    "kokoro": 2451,
    "piper-john": 2670,
    "piper-ljspeech": 2670,
    "ppocr-det": 297,
    "ppocr-rec": 383,
    "silero-vad": 182,
    "magika": 93,
}


@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_export_is_faithful_and_no_larger_than_any_peers(name):
    graph = ingest.parse(zoo.path(name), ingest.Options(enable=("fold-into-conv",)))
    verdict = zoo.judged(name, exported(graph), rounded=True)
    assert verdict.faults == []
    assert verdict.nodes <= FEWEST_NODES_OF_A_PEER[name]
