"""The scores against independent implementations, and the gate."""

from functools import cache
from importlib.resources import files

import lpips
import numpy as np
import pyarrow as pa
import pytest
import scipy.linalg
import scipy.stats
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import lab2rgb, rgb2lab
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support import create_photo

from ct2.errors import UsageError
from ct2.metrics import extractors, report
from ct2.metrics.accumulator import CAPTION, MetricAccumulator
from ct2.metrics.extractors import load_inception_weights, load_vgg_weights
from ct2.metrics.gate import list_gate_failures
from ct2.metrics.moments import Moments, compute_frechet_distance
from ct2.metrics.photo_scores import estimate_differences
from ct2.metrics.pixels import compute_psnr, compute_ssim
from ct2.metrics.scorer import Scorer, build_table
from ct2.storage import hash_file, parse_location

pytestmark = pytest.mark.filterwarnings("ignore:Conversion from CIE-LAB", "ignore::UserWarning")
ORIGINALS = [np.asarray(create_photo(seed, 64, 64)) for seed in range(9)]


def transform_chroma(transform):
    labs = [rgb2lab(original) for original in ORIGINALS]
    changed = (lab2rgb(np.dstack([lab[..., 0], transform(lab[..., 1:])])) for lab in labs)
    return [np.rint(255 * rgb).astype(np.uint8) for rgb in changed]


GRAYS = transform_chroma(np.zeros_like)


def measure_images(images, scorer=None, chunks=(range(9),)):
    """Adds one table for each range of photo indices in `chunks`."""
    scorer, accumulator = scorer or Scorer(), MetricAccumulator()
    for indices in chunks:
        groups = ({"original": ORIGINALS[i], "gray": GRAYS[i], "model": images[i]} for i in indices)
        rows = [{"name": ""} | scorer.measure_images(group) for group in groups]
        accumulator.add_table(build_table(rows))
    return accumulator


@given(st.integers(0, 99), st.integers(7, 60), st.integers(1, 60))
def test_psnr_and_ssim_match_scikit_image(seed, side, noise):
    original = np.asarray(create_photo(seed, side, 40))
    noisy = (original + np.random.default_rng(seed).normal(0, noise, original.shape)).clip(0, 255)
    noisy = noisy.astype(np.uint8)
    assert compute_psnr(noisy, original) == pytest.approx(peak_signal_noise_ratio(original, noisy))
    expected = structural_similarity(original, noisy, channel_axis=2, data_range=255)
    assert compute_ssim(noisy, original) == pytest.approx(expected, abs=1e-4)
    assert compute_psnr(original, original) == 50


def test_lpips_matches_the_lpips_package():
    weights = load_vgg_weights()
    reference = lpips.LPIPS(pretrained=False, net="vgg", pnet_rand=True, verbose=False)
    # torch cannot load the package's file safely, so this searches its raw bytes for the weights.
    package_file = (files("lpips") / "weights/v0.1/vgg.pth").read_bytes()
    for index, layer in enumerate(reference.lins):
        linear = weights[f"linear.{index}"]
        assert linear.numpy().tobytes() in package_file
        layer.model[1].weight.data.copy_(linear.view(1, -1, 1, 1))
    for name, tensor in reference.net.state_dict().items():
        tensor.copy_(weights["features." + name.partition(".")[2]])
    a, b = (
        torch.tensor(np.stack(group[:3])).permute(0, 3, 1, 2) / 255 for group in (ORIGINALS, GRAYS)
    )
    actual = measure_images(GRAYS, Scorer(weights, None, "fp32"), [range(3)]).per_photo[
        "model", "lpips"
    ]
    assert actual == pytest.approx(reference(a, b, normalize=True).flatten().tolist(), abs=1e-4)


def test_fid_matches_timms_inception_and_the_nuclear_norm_formula():
    network = timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=0).eval()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)

    def extract_features(images):
        batch = torch.tensor(np.stack(images[:5])).permute(0, 3, 1, 2) / 255
        batch = torch.nn.functional.interpolate(batch, (299, 299), mode="bilinear")
        with torch.no_grad():
            return network(batch * 2 * std + 2 * mean - 1).double().numpy()

    a, b = extract_features(ORIGINALS), extract_features(GRAYS)
    centered_a, centered_b = ((rows - rows.mean(0)) / np.sqrt(len(rows) - 1) for rows in (a, b))
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.square([centered_a, centered_b]).sum()
    expected -= 2 * np.linalg.norm(centered_a @ centered_b.T, "nuc")
    scores = measure_images(
        GRAYS, Scorer(None, load_inception_weights(None), "fp32"), [range(5)]
    ).compute_scores()
    assert scores["model"]["fid"]["value"] == pytest.approx(expected, rel=1e-3)


def test_fid_weights_overrides_the_hub_and_never_unpickles_a_legacy_file(tmp_path, monkeypatch):
    hub_weights, name = load_inception_weights(None), "Conv2d_1a_3x3.bn.bias"
    torch.save(hub_weights | {name: hub_weights[name] + 1}, tmp_path / "new.pth")
    assert torch.equal(
        load_inception_weights(parse_location(tmp_path / "new.pth"))[name], hub_weights[name] + 1
    )

    legacy = parse_location(tmp_path / "legacy.pth")
    torch.save({name: hub_weights[name] + 1}, legacy.path, _use_new_zipfile_serialization=False)
    with pytest.raises(UsageError, match=r"predates PyTorch 1\.6"):
        load_inception_weights(legacy)
    monkeypatch.setattr(extractors, "_LEGACY_INCEPTION_DIGEST", hash_file(legacy)[:8])
    assert torch.equal(load_inception_weights(legacy)[name], hub_weights[name])


@pytest.mark.parametrize(("protocol", "photo_count"), [("center", 1999), ("val5k", 5000)])
def test_the_report_qualifies_fid_and_shows_table_1_only_for_val5k(protocol, photo_count):
    accumulator = measure_images(GRAYS)
    scores = accumulator.compute_scores()
    scores["model"]["fid"], scores["gray"]["fid"] = {"value": 12.34}, {"value": 20}
    summary = {"scores": scores, "photos": photo_count, "protocol": protocol, "extractors": {}}
    page = report.render_report(summary, accumulator, [], {}).decode()
    assert f"FID on {photo_count:,} photos ↓" in page
    assert ("mostly bias" in page) == (photo_count < 2000)
    for row in ("Scored</th><td>12.34", "CT²</th><td>5.51</td><td>23.50"):
        assert (row in page) == (protocol == "val5k")


@given(st.integers(0, 99), st.integers(3, 60))
def test_the_frechet_distance_matches_scipy_even_with_fewer_photos_than_features(seed, count):
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(shift, 1, (count, 12)) @ rng.normal(size=(12, 12)) for shift in (0, 1))
    covariance_a, covariance_b = np.cov(a.T), np.cov(b.T)
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(covariance_a + covariance_b)
    expected -= 2 * np.trace(scipy.linalg.sqrtm(covariance_a @ covariance_b).real)
    moments_a, moments_b = Moments(), Moments()
    moments_a.add_rows(a[:2])
    moments_a.add_rows(a[2:])
    moments_b.add_rows(b)
    assert compute_frechet_distance(moments_a, moments_b) == pytest.approx(expected, abs=1e-3)


def test_scores_are_independent_of_chunking_and_the_margin_is_a_t_interval():
    images = transform_chroma(lambda ab: ab / 2)
    single, chunked = measure_images(images), measure_images(images, chunks=[range(2), range(2, 9)])
    for metric, score in single.compute_scores()["model"].items():
        assert chunked.compute_scores()["model"][metric] == pytest.approx(score)
    values = single.per_photo["model", "psnr"]
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert single.compute_scores()["model"]["psnr"]["margin"] == pytest.approx((high - low) / 2)


def test_r_precision_is_the_fraction_of_images_that_retrieve_their_caption():
    accumulator, captions = measure_images(GRAYS), list(np.eye(9))
    accumulator.embeddings |= {CAPTION: captions, "model": captions[:6] + captions[:3]}
    assert accumulator.compute_scores()["model"]["r_precision"]["value"] == pytest.approx(6 / 9)


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda ab: 0.8 * ab, ""),
        (np.zeros_like, "nearly gray"),
        (lambda ab: np.random.default_rng(0).normal(0, 14, ab.shape), "chroma correlation"),
        (lambda ab: np.zeros_like(ab) + np.array([12, 22]), "chroma correlation"),
        (lambda ab: 2.5 * ab, "oversaturated"),
    ],
)
def test_the_gate_rejects_gray_noise_tints_and_oversaturation(transform, reason):
    scores = measure_images(transform_chroma(transform)).compute_scores()
    failures = "; ".join(list_gate_failures(scores, 0, 0.95))
    assert reason in failures
    assert bool(failures) == bool(reason)


def build_photo_table(model_values, champion_values):
    return pa.table({"model/lpips": model_values, "champion/lpips": champion_values})


@given(st.integers(0, 99), st.integers(2, 50))
def test_a_paired_difference_matches_scipy_and_skips_nulls(seed, count):
    a, b = np.random.default_rng(seed).random((2, count))
    difference = estimate_differences(build_photo_table([*a, None], [*b, 1.0]))["lpips"]
    low, high = scipy.stats.ttest_rel(a, b).confidence_interval()
    expected = {"value": (low + high) / 2, "margin": (high - low) / 2, "photos": count}
    assert difference == pytest.approx(expected)


@cache
def get_plausible_scores():
    return measure_images(transform_chroma(lambda ab: 0.8 * ab)).compute_scores()


def judge_model(differences, tolerance=0.0, known_count=0, **champion_values):
    """The model's LPIPS is the champion's plus `differences`, which vary less than the photos do."""
    baseline = np.linspace(0.1, 0.3, len(differences))
    table, scores = build_photo_table(baseline + differences, baseline), get_plausible_scores()
    model = scores["model"] | {"lpips": {"value": 0.2}, "frechet_vgg": {"value": 10}}
    scores = scores | {
        "model": model,
        "champion": model | {metric: {"value": v} for metric, v in champion_values.items()},
        "difference": estimate_differences(table),
        "retention": estimate_differences(table[:known_count]),
    }
    return "; ".join(list_gate_failures(scores, tolerance, 0.95))


NOISE = np.tile([0.01, -0.01], 50)  # its margin is 0.002


@pytest.mark.parametrize(
    ("differences", "tolerance", "reason"),
    [
        (NOISE - 0.003, 0, ""),
        (NOISE - 0.001, 0, "no significant improvement"),
        (NOISE * 0, 0, "no significant improvement"),
        (NOISE * np.nan, 9, "a loss may exceed"),
        ([-0.1], 0, "no significant improvement"),  # one photo has no interval
        (NOISE + 0.001, 0.02, ""),
        (NOISE + 0.003, 0.02, "a loss may exceed promote.tolerance"),
    ],
)
def test_the_gate_needs_a_gain_beyond_the_paired_interval(differences, tolerance, reason):
    failures = judge_model(differences, tolerance)
    assert reason in failures
    assert bool(failures) == bool(reason)


def test_the_gate_rejects_a_gain_on_new_photos_that_costs_the_known_ones():
    new = NOISE - 0.05
    assert not judge_model([*(NOISE + 0.001), *new], known_count=100)
    failures = judge_model([*(NOISE + 0.003), *new], known_count=100)
    assert failures.startswith("worse on the champion's validation set: LPIPS +0.0030")


def test_a_guard_vetoes_a_paired_gain_only_beyond_its_noise():
    assert not judge_model(NOISE - 0.003, frechet_vgg=9.5, psnr=99)
    assert "frechet_vgg" in judge_model(np.tile(NOISE, 50) - 0.003, frechet_vgg=9.5)
    assert "frechet_vgg" in judge_model(NOISE - 0.003, frechet_vgg=8)
    assert "colorfulness" in judge_model(NOISE - 0.003, colorfulness=99)
