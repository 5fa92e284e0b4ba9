"""The shipped models."""

import numpy as np
import pytest
import skimage.data
from PIL import Image
from skimage.color import rgb2lab
from support import ROOT, write_scenes

from ct2 import Colorizer, CT2Error
from ct2.inference.options import ColorizeOptions
from ct2.inference.pipeline import prepare_input
from ct2.metrics.pixels import compute_psnr
from ct2.models import hub
from ct2.models.references import SHIPPED_DIRECTORY

FIRST_STARTER = ROOT / "tests/fixtures/reference/starter"  # the base of `starter-captions`


@pytest.fixture(scope="module")
def colorizer():
    return Colorizer.load()


def test_the_weights_are_small():
    assert sum(path.stat().st_size for path in SHIPPED_DIRECTORY.rglob("*.*")) < 20e6


@pytest.mark.parametrize("name", ["chelsea", "coffee"])
def test_starter_has_a_higher_psnr_than_the_gray_input(colorizer, name):
    original = getattr(skimage.data, name)()
    gray = np.asarray(colorizer(Image.fromarray(original), saturation=0))
    assert (
        compute_psnr(np.asarray(colorizer(Image.fromarray(gray))), original)
        > compute_psnr(gray, original) + 1
    )


def test_a_caption_colors_the_suit_but_not_the_face(colorizer):
    photo = Image.fromarray(skimage.data.astronaut())
    red, blue = (
        rgb2lab(colorizer(photo, caption=f"a woman in a {c} suit")) for c in ("red", "blue")
    )
    distance = np.linalg.norm(red - blue, axis=2)
    assert distance[330:420, 90:170].mean() > 20
    assert distance[90:150, 200:250].mean() < 10


@pytest.mark.parametrize("template", ["a {} motorcycle", "the motorcycle is {}"])
def test_a_color_may_precede_or_follow_its_object(colorizer, template):
    photo = Image.fromarray(skimage.data.stereo_motorcycle()[0])
    red, green = (rgb2lab(colorizer(photo, caption=template.format(c))) for c in ("red", "green"))
    assert (red - green)[190:230, 370:440, 1].mean() > 20


def test_a_caption_with_no_color_warns_and_keeps_the_base_models_colors(colorizer):
    photo = Image.fromarray(skimage.data.astronaut())
    with pytest.warns(UserWarning, match="no object-color pair"):
        captioned = colorizer(photo, caption="a woman smiles")
    expected = Colorizer.load(FIRST_STARTER)(photo)
    assert compute_psnr(np.asarray(captioned), np.asarray(expected)) > 35


def test_an_archive_of_the_first_starter_is_not_colorized_again(run_cli, tmp_path):
    command = "colorize", write_scenes(tmp_path / "in", range(2), "L"), "-o", tmp_path / "out"
    run_cli(*command, "--model", FIRST_STARTER)
    assert "0 replaced, 0 unchanged, 2 kept" in run_cli(*command)


@pytest.mark.parametrize("name", ["astronaut", "camera", "chelsea"])
def test_a_portrait_or_an_animal_is_not_taken_for_a_group(colorizer, name):
    gray = np.asarray(Image.fromarray(getattr(skimage.data, name)()).convert("L"))
    item = prepare_input(gray, ColorizeOptions(), colorizer.predictor.info)
    assert not colorizer.predictor.predict([item])[0].is_group


def test_the_offline_error_gives_the_download_command(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(CT2Error, match="hf download timm/vit_small_patch14_dinov2"):
        Colorizer.load()


def test_an_encoder_with_another_hash_is_refused(monkeypatch, tmp_path):
    (tmp_path / "other").write_bytes(b"other")
    monkeypatch.setattr(hub, "download_file", lambda *_: tmp_path / "other")
    with pytest.raises(CT2Error, match="not the file that this model was trained with"):
        Colorizer.load()
