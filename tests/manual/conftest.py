import numpy as np
import onnx
import pytest

from tests.support.models import model


@pytest.fixture
def folder(tmp_path):
    """With the files that the pages take for granted."""
    text = "g (float[batch,3,8,8] x) => (float[batch,16,6,6] y) { y = Conv(x, w) }"
    (tmp_path / "zoo").mkdir()
    for name in ("model.onnx", "zoo/other.onnx"):
        onnx.save(model(text, w=np.ones((16, 3, 3, 3), np.float32)), tmp_path / name)
    return tmp_path
