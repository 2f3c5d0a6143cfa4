"""Published models as NumPy modules, against onnxruntime on the original files."""

import onnx
import pytest

import ingest
from tests.support import zoo
from tests.support.judge import agree, session
from tests.support.numpy_modules import load
from tests.support.registries import add

pytestmark = [pytest.mark.zoo, pytest.mark.filterwarnings("error")]


def exported_module(source, folder):
    add(registry := ingest.Registry(folder / "registry"), source)
    registry.open("m").export(folder / "out", layout="numpy")
    return load(folder / "out")


@pytest.mark.parametrize("name", sorted({*zoo.NAMES} - {"kokoro"}))
def test_a_module_matches_onnxruntime(name, tmp_path):
    module, runner = exported_module(zoo.path(name), tmp_path), session(onnx.load(zoo.path(name)))
    for feed in zoo.feeds(name):
        if "attention_mask" in feed:
            feed["attention_mask"][1:, -5:] = 0
        assert agree(runner.run(None, feed), [*module.run(**feed)], zoo.tolerance(name))


def test_kokoro_matches_onnxruntime_before_and_after_its_chaotic_step(tmp_path):
    """It takes the phase of a spectrum in which some bins are rounding noise, so both runs get one spectrum.

    The spectrum is that of sines of over 1,000 radians, and onnxruntime's own optimiser moves it by 0.2%.
    """
    proto = onnx.load(zoo.path("kokoro"))
    (stft,) = (node for node in proto.graph.node if node.op_type == "STFT")
    given = stft.output[0]
    proto.graph.output.append(onnx.ValueInfoProto(name=given))
    runner = session(proto)
    proto.graph.output[-1].name = stft.output[0] = "computed"
    proto.graph.input.append(onnx.helper.make_tensor_value_info(given, onnx.TensorProto.FLOAT, [None] * 4))
    module = exported_module(proto, tmp_path)
    for feed in zoo.feeds("kokoro"):
        waveform, spectrum = runner.run(None, feed)
        found = module.run(**feed, **{given: spectrum})
        assert agree(waveform, found[0]) and agree(spectrum, found[1], 5e-3)
