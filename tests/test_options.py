"""An option is defined once, and adding one invalidates no finished work."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from pydantic import Field
from support import create_job, create_photo

from ct2 import Colorizer
from ct2.batch.options import BatchOptions
from ct2.config.load import load_recipe
from ct2.config.recipe import KEYS, Recipe
from ct2.errors import UsageError
from ct2.execution.fingerprints import compute_fingerprint
from ct2.inference.options import ALGORITHM_VERSION, ColorizeOptions
from ct2.stages import STAGES

FLAGS = "compare", "whole_image"
VALID_VALUES = {"caption": "a red hat", "saturation": 0.5, "size": 32} | dict.fromkeys(FLAGS, True)
INVALID_VALUES = {"caption": "?!", "saturation": 5, "size": 8} | dict.fromkeys(FLAGS, "maybe")


@pytest.fixture(scope="module")
def colorizer(caption_model):
    return Colorizer.load(caption_model)


@pytest.fixture
def command(caption_model, tmp_path):
    create_photo().save(tmp_path / "in.png")
    return "colorize", tmp_path / "in.png", "-o", tmp_path / "out.png", "--model", caption_model


@pytest.mark.parametrize("name", ColorizeOptions.model_fields)
def test_an_option_is_a_keyword_a_flag_and_an_infer_key(
    colorizer, run_cli, command, tmp_path, name
):
    value, flag = VALID_VALUES[name], f"--{name.replace('_', '-')}"
    mounted = ImageOps.expand(create_photo(1, 160, 120), 16, "white")
    mounted.save(tmp_path / "in.png")
    # First, because it sets the thread count, on which the rounding depends.
    run_cli(*command, flag if value is True else f"{flag}={value}")
    expected = colorizer(mounted, **{name: value})
    assert not np.array_equal(expected, colorizer(mounted))
    assert np.array_equal(Image.open(tmp_path / "out.png"), expected)
    assert getattr(load_recipe(None, {f"infer.{name}": str(value)}).recipe.infer, name) == value


@pytest.mark.parametrize("name", ColorizeOptions.model_fields)
def test_an_invalid_value_raises_a_usage_error_that_names_the_option(
    colorizer, run_cli, command, name
):
    value, flag = INVALID_VALUES[name], f"--{name.replace('_', '-')}"
    with pytest.raises(UsageError, match=name):
        colorizer(create_photo(), **{name: value})
    with pytest.raises(UsageError, match=name):
        load_recipe(None, {f"infer.{name}": str(value)})
    assert name.replace("_", "-") in run_cli(*command, f"{flag}={value}", status=2)


def test_an_unknown_keyword_raises_a_usage_error(colorizer):
    with pytest.raises(UsageError, match="saturaton"):
        colorizer(create_photo(), saturaton=2)


def test_a_new_option_changes_the_job_keys_only_when_it_is_set(tmp_path, monkeypatch):
    class ExtendedOptions(ColorizeOptions):
        strength: float = 1.0

    class ExtendedBatchOptions(BatchOptions, ExtendedOptions):
        pass

    keys = create_job(tmp_path, BatchOptions(saturation=2)).keys
    monkeypatch.setattr("ct2.batch.job.ColorizeOptions", ExtendedOptions)
    assert create_job(tmp_path, ExtendedBatchOptions(saturation=2)).keys == keys
    assert not create_job(tmp_path, ExtendedBatchOptions(saturation=2, strength=0.5)).keys & keys


def test_a_new_algorithm_version_changes_the_job_keys(tmp_path, monkeypatch):
    keys = create_job(tmp_path).keys
    monkeypatch.setattr("ct2.batch.job.ALGORITHM_VERSION", ALGORITHM_VERSION + 1)
    assert not create_job(tmp_path).keys & keys


@pytest.mark.parametrize("workdir_version", [1, 2])
def test_a_fingerprint_changes_with_a_non_default_value_or_the_algorithm_version(
    monkeypatch, workdir_version
):
    settings = Recipe().flatten_sections(["infer"]) | {"infer.saturation": 2.0}

    def get_fingerprint(added_settings, algorithm_version=1):
        return compute_fingerprint(
            workdir_version, algorithm_version, settings | added_settings, "input"
        )

    original = get_fingerprint({})
    monkeypatch.setitem(KEYS, "infer.strength", Field(1.0))
    assert get_fingerprint({"infer.strength": 1.0}) == original
    assert get_fingerprint({"infer.strength": 0.5}) != original
    assert get_fingerprint({}, algorithm_version=2) != original


@pytest.mark.parametrize("stage", ["infer", "evaluate"])
def test_a_stage_that_colorizes_has_at_least_the_inference_algorithm_version(stage):
    assert STAGES[stage].algorithm_version >= ALGORITHM_VERSION
