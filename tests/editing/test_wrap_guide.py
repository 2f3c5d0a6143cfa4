"""The guide wraps a classifier, and the result agrees with Pillow and NumPy around the original file."""

import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import ingest
from tests.support import judge, zoo
from tests.support.manual import examples
from tests.support.models import exported, model
from tests.support.resnet import resnet18

SIZES = [(224, 224), (301, 500), (640, 333), (37, 90)]
ESPRESSO, DOMESTIC_CATS = 967, range(281, 286)  # among ImageNet's classes


def followed_guide(folder):
    """The version that the guide publishes, given `resnet.onnx` and `photo.png` in the folder."""
    with examples("docs/guides/wrap.md", folder) as page:
        page.sh()
        page.python()
    return ingest.Registry(folder / "registry").open("resnet-photos")


def top_five(classifier, image):
    """The classes and their scores, from a session of the original file."""
    side = min(image.shape[:2])
    top, left = ((size - side) // 2 for size in image.shape[:2])
    planes = [
        Image.fromarray(image[..., channel].astype(np.float32))
        .crop((left, top, left + side, top + side))
        .resize((224, 224), Image.Resampling.BILINEAR)
        for channel in range(3)
    ]
    pixels = (np.dstack(planes) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    [[logits]] = classifier.run(None, {"pixels": np.float32([np.moveaxis(pixels, -1, 0)])})
    scores = np.exp(logits - np.logaddexp.reduce(logits))
    classes = scores.argsort()[::-1][:5]
    return classes, scores[classes]


def assert_agrees(wrapped, classifier, photo):
    """On the photo at several sizes, both from the store and as an export."""
    original = judge.session(classifier)
    for session in (wrapped.session(), judge.session(exported(wrapped.graph))):
        for size in SIZES:
            image = np.asarray(photo.resize(size))
            classes, scores = session.run(None, {"image": image})
            expected_classes, expected_scores = top_five(original, image)
            assert classes.tolist() == expected_classes.tolist()
            np.testing.assert_allclose(scores, expected_scores, rtol=1e-3)


def test_on_a_stand_in(tmp_path):
    rng = np.random.default_rng(0)
    text = """g (float[batch,3,224,224] pixels) => (float[batch,100] logits) {
        pooled = MaxPool<kernel_shape=[14,14], strides=[14,14]>(pixels)
        features = Flatten(pooled)
        logits = MatMul(features, w)
    }"""
    classifier = model(text, opset=17, w=rng.standard_normal((768, 100), np.float32) / 20)
    photo = Image.fromarray(rng.integers(0, 256, (40, 60, 3), np.uint8))
    onnx.save(classifier, tmp_path / "resnet.onnx")
    photo.save(tmp_path / "photo.png")
    assert_agrees(followed_guide(tmp_path), classifier, photo)


@pytest.mark.zoo
def test_on_resnet_18_and_real_photos(tmp_path):
    onnx.save(classifier := resnet18(), tmp_path / "resnet.onnx")
    shutil.copy(zoo.photo("espresso"), tmp_path / "photo.png")
    wrapped = followed_guide(tmp_path)
    espresso, cat = (Image.open(zoo.photo(name)).convert("RGB") for name in ("espresso", "cat"))
    assert_agrees(wrapped, classifier, cat)

    session = wrapped.session()
    classes, scores = session.run(None, {"image": np.asarray(espresso)})
    assert classes[0] == ESPRESSO and scores[0] > 0.99
    assert session.run(["classes"], {"image": np.asarray(cat)})[0][0] in DOMESTIC_CATS
