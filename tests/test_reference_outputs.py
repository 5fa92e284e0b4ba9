"""The networks against the outputs of commit a79a09e; see fixtures/README.md."""

import numpy as np
import pytest
from PIL import Image
from support import ROOT, predict_grids
from synthetic import write_synthetic_model

from ct2 import Colorizer
from ct2.inference.pipeline import NetworkInput

REFERENCE = ROOT / "tests/fixtures/reference"
CAPTION = "a woman in a red suit beside a blue flag"
LIGHTNESS = np.asarray(Image.open(REFERENCE / "input.png")) / np.float32(2.55)


def assert_reference_ab(name, colorizer, lightness):
    [ab] = predict_grids(colorizer.predictor, [NetworkInput(lightness.copy(), CAPTION)])
    np.testing.assert_allclose(ab, np.load(REFERENCE / "ab.npz")[name], atol=0.02, rtol=1e-3)


@pytest.mark.parametrize("name", ["paper", "paper-wide", "lcoder", "lcoder-light"])
def test_a_synthetic_network_predicts_the_reference_ab(name, tmp_path):
    directory = write_synthetic_model(REFERENCE / f"{name}.json", tmp_path)
    colorizer = Colorizer.load(directory, device="cpu", precision="fp32")
    assert_reference_ab(name, colorizer, LIGHTNESS[::2, ::2])


@pytest.mark.parametrize(("name", "caption"), [("starter", None), ("starter-captions", CAPTION)])
def test_a_released_model_gives_the_reference_image(name, caption):
    model = name if caption else REFERENCE / name
    colorizer = Colorizer.load(model, device="cpu", precision="fp32")
    assert_reference_ab(name, colorizer, LIGHTNESS[:84, :126])
    image = np.asarray(colorizer(REFERENCE / "input.png", caption=caption), int)
    difference = np.abs(image - np.asarray(Image.open(REFERENCE / f"{name}.png")))
    assert difference.max() <= 1
    assert difference.mean() < 0.01
