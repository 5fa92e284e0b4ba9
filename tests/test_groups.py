"""A photo that the model's detector takes for a group is predicted at twice the working size."""

import numpy as np
import pytest
import torch
from support import create_photo, create_tiny_network

from ct2 import Colorizer
from ct2.inference.options import ColorizeOptions
from ct2.inference.pipeline import colorize_arrays, prepare_input
from ct2.models.directory import ModelDirectory
from ct2.models.weights import save_model
from ct2.networks.config import GroupDetector
from ct2.storage import parse_location
from ct2.training.initial_model import build_initial_spec

GROUP = create_photo(0, 200, 150).convert("L")
OTHER = GROUP.point(lambda level: level // 3)


@pytest.fixture(scope="module")
def plain(tiny_model):
    return Colorizer.load(tiny_model, device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def model(plain, tmp_path_factory):
    """The tiny model, with a detector that separates GROUP from OTHER."""
    network, info = create_tiny_network(), plain.predictor.info
    inputs = [prepare_input(np.asarray(p), ColorizeOptions(), info) for p in (GROUP, OTHER)]
    with torch.no_grad():
        lightness = torch.tensor(np.stack([item.lightness[None] for item in inputs]))
        group, other = network.encode_image(lightness).mean(dim=1).numpy()
    weights = group - other
    detector = GroupDetector(weights=weights.tolist(), bias=float(-weights @ (group + other) / 2))
    directory = tmp_path_factory.mktemp("model")
    spec = network.config.model_copy(update={"group_detector": detector})
    save_model(network, spec, parse_location(directory))
    return directory


@pytest.fixture
def colorizer(model):
    return Colorizer.load(model, device="cpu", precision="fp32")


@pytest.mark.parametrize("batch_size", [1, 4])
def test_only_the_groups_in_a_batch_are_enlarged(plain, colorizer, batch_size):
    predictor = colorizer.predictor
    predictor.info = predictor.info._replace(batch_size=batch_size)
    enlarged, other = plain(GROUP, size=2 * predictor.info.default_size), plain(OTHER)
    assert np.abs(np.asarray(enlarged, int) - plain(GROUP)).mean() > 1
    grays = list(map(np.asarray, [OTHER, GROUP, GROUP, OTHER, GROUP]))
    actual = np.array(colorize_arrays(grays, [""] * 5, predictor), int)
    assert np.abs(actual - np.array([other, enlarged, enlarged, other, enlarged])).max() <= 1


def test_a_chosen_size_and_a_small_photo_are_not_enlarged(plain, colorizer):
    assert np.array_equal(colorizer(GROUP, size=48), plain(GROUP, size=48))
    small, info = GROUP.resize((100, 75)), colorizer.predictor.info
    [prediction] = colorizer.predictor.predict(
        [prepare_input(np.asarray(small), ColorizeOptions(), info)]
    )
    assert prediction.is_group
    assert np.array_equal(colorizer(small), plain(small))


def test_the_detector_is_part_of_the_digest_and_survives_fine_tuning(plain, model):
    spec = ModelDirectory.open(parse_location(model)).spec
    assert spec.digest != plain.predictor.info.model_digest
    assert build_initial_spec({}, spec.prior, spec).group_detector == spec.group_detector
