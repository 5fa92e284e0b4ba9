"""Colorizing with captions, through the library and the CLI."""

import numpy as np
import pytest
from PIL import Image
from support import create_photo

from ct2 import Colorizer
from ct2.errors import UsageError


def test_the_result_depends_on_words_but_not_on_case_or_punctuation(caption_model):
    colorizer = Colorizer.load(caption_model)
    normalized, punctuated, reworded = (
        np.asarray(colorizer(create_photo(), caption=text))
        for text in ("a red cafe car", " “A RED café-car!”\n", "a blue cafe car")
    )
    assert np.array_equal(normalized, punctuated)
    assert not np.array_equal(normalized, reworded)


@pytest.mark.parametrize(
    ("caption", "message"),
    [
        ("red " * 65, "too long"),
        ("x" * 10**7, "too long"),
        ("?!", "no words"),
        ("红色的车", "English"),
    ],
    ids=range(4),
)
def test_an_invalid_caption_raises(caption_model, caption, message):
    with pytest.raises(UsageError, match=message):
        Colorizer.load(caption_model)(create_photo(), caption=caption)


def test_a_model_without_a_text_encoder_refuses_a_caption(run_cli, tiny_model, tmp_path):
    create_photo().save(tmp_path / "a.png")
    arguments = tmp_path / "a.png", "-o", tmp_path / "b.png", "--model", tiny_model
    assert "cannot use a caption" in run_cli("colorize", *arguments, "--caption", "red", status=2)
    with pytest.raises(UsageError, match="cannot use a caption"):
        Colorizer.load(tiny_model)(create_photo(), caption="red")


def test_a_caption_file_applies_to_a_batch_and_a_changed_caption_is_recolorized(
    run_cli, caption_model, tmp_path
):
    (tmp_path / "in").mkdir()
    for name in "abc":
        create_photo().convert("L").save(tmp_path / f"in/{name}.png")
    caption_file = tmp_path / "captions.csv"
    command = "colorize", tmp_path / "in", "-o", tmp_path / "out", "--model", caption_model
    caption_file.write_text(
        f"file,caption\na.png,a red hat\nb.png,{'red ' * 99}\nmissing.png,blue\n"
    )
    output = run_cli(*command, "--captions", caption_file, status=1)
    assert all(
        part in output for part in ("b.png: the caption is too", "missing.png", "1 photos have no")
    )
    caption_file.write_text("file,caption\na.png,a green hat\n")
    assert "1 new, 1 replaced, 1 unchanged" in run_cli(*command, "--captions", caption_file)
    expected = Colorizer.load(caption_model)(tmp_path / "in/a.png", caption="a green hat")
    assert np.array_equal(Image.open(tmp_path / "out/a.png"), expected)

    plot_path = tmp_path / "map.png"
    flags = "--caption", "a red hat", "-o", plot_path, "--model", caption_model
    (tmp_path / "in/a.png").chmod(0o600)
    run_cli("explain", tmp_path / "in/a.png", *flags)
    assert plot_path.stat().st_mode & 0o077 == 0
    assert Image.open(plot_path).width > 3 * 128
