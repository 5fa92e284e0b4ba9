"""Batched prediction, which a GPU uses, on a CPU with `batch_size` 4."""

import io
import json
import tarfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageSequence
from support import create_job, create_photo, encode_image, predict_grids, read_files

from ct2 import Colorizer, CT2Error
from ct2.batch.options import BatchOptions
from ct2.batch.planning import plan_outputs
from ct2.batch.run import run_batch
from ct2.batch.worker import write_outputs
from ct2.data.sources import list_files
from ct2.images.read import Photo
from ct2.inference.pipeline import NetworkInput
from ct2.storage import parse_location

# One size, so that only its pixels distinguish a page from a shifted one.
PAGES = [create_photo(seed).convert("L") for seed in range(12)]
OUTPUT_MODES = pytest.mark.parametrize("photos_per_shard", [None, 4], ids=["tree", "shards"])


def load_batched_predictor(model):
    """Returns the predictor, and a list that receives the shape of each encoded batch."""
    predictor, shapes = Colorizer.load(model, device="cpu", precision="fp32").predictor, []
    predictor.info = predictor.info._replace(batch_size=4)
    predictor.network.encoder.register_forward_hook(
        lambda _, arguments, output: shapes.append(tuple(arguments[0].shape))
    )
    return predictor, shapes


def create_input(seed, width=64, caption=None):
    gray = np.asarray(create_photo(seed, width, 32).convert("L"))
    return NetworkInput(gray / np.float32(2.55), caption)


def assert_single_predictions(predictor, inputs, predictions):
    for item, actual in zip(inputs, predictions, strict=True):
        np.testing.assert_allclose(actual, predict_grids(predictor, [item])[0], atol=0.01)


def encode_pages(pages, format="TIFF", **options):
    return encode_image(pages[0], format, save_all=True, append_images=pages[1:], **options)


def encode_tiff_with_corrupt_page(pages, corrupt_index):
    data = bytearray(encode_pages(pages, compression="tiff_adobe_deflate"))
    offset = tifffile.TiffFile(io.BytesIO(data)).pages[corrupt_index].dataoffsets[0]
    data[offset : offset + 200] = b"\xff" * 200
    return bytes(data)


def run_job(job, files, predictor, captions=None):
    """Colorizes `files` in one call. Returns the failures' causes and the outputs, by input name."""
    source = job.destination.parent / "in"
    for name, data in files.items():
        (source / name).write(data)
    entries = [e._replace(caption=(captions or {}).get(e.name, "")) for e in list_files(source)]
    outcomes = run_batch(job, entries, lambda outputs: write_outputs(job, outputs, predictor))
    assert sorted(outcome.name for outcome in outcomes) == sorted(files)
    causes = {outcome.name: outcome.cause for outcome in outcomes if outcome.status == "failed"}
    written = read_files(Path(job.destination.path))
    assert written.keys() == {outcome.output for outcome in outcomes if outcome.output}
    if not job.photos_per_shard:
        return causes, {o.name: written[o.output] for o in outcomes if o.output}
    return causes, dict(sample for shard in written.values() for sample in iter_samples(shard))


def iter_samples(shard):
    with tarfile.open(fileobj=io.BytesIO(shard)) as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    for name, data in members.items():
        if not name.endswith(".json"):
            yield json.loads(members[f"{name.partition('.')[0]}.json"])["name"], data


def assert_own_pixels(model, outputs, expected_pages):
    colorizer = Colorizer.load(model, device="cpu", precision="fp32")
    assert outputs.keys() == expected_pages.keys()
    for name, pages in expected_pages.items():
        frames = ImageSequence.Iterator(Image.open(io.BytesIO(outputs[name])))
        for frame, page in zip(frames, pages, strict=True):
            assert np.abs(np.asarray(frame, int) - np.asarray(colorizer(page))).max() <= 1, name


def test_predict_buckets_by_shape_and_preserves_order(tiny_model):
    predictor, shapes = load_batched_predictor(tiny_model)
    widths = 64, 48, 64, 64, 32, 48, 64, 64
    inputs = [create_input(seed, width) for seed, width in enumerate(widths)]
    predictions = predict_grids(predictor, inputs)
    assert sorted(shapes) == [(1, 1, 32, 32), (1, 1, 32, 64), (2, 1, 32, 48), (4, 1, 32, 64)]
    assert_single_predictions(predictor, inputs, predictions)


@pytest.mark.parametrize("guidance", [0, 2])
def test_captions_of_different_lengths_share_a_batch(caption_model, guidance):
    predictor, shapes = load_batched_predictor(caption_model)
    config = predictor.network.config
    decoding = config.decoding.model_copy(update={"guidance": guidance})
    predictor.network.config = config.model_copy(update={"decoding": decoding})
    captions = "red hat", None, "a blue snowmobile beside a green house", "a dog"
    inputs = [create_input(seed, caption=caption) for seed, caption in enumerate(captions)]
    predictions = predict_grids(predictor, inputs)
    assert shapes == [(4, 1, 32, 64)]
    assert_single_predictions(predictor, inputs, predictions)


def test_an_out_of_memory_error_halves_the_batch(tiny_model):
    predictor, shapes = load_batched_predictor(tiny_model)
    inputs, max_batch_size = list(map(create_input, range(7))), 2

    def check_batch_size(module, arguments, output):
        if len(output) > max_batch_size:
            raise torch.OutOfMemoryError

    predictor.network.encoder.register_forward_hook(check_batch_size)
    predictions = predict_grids(predictor, inputs)
    assert [shape[0] for shape in shapes] == [4, 2, 2, 3, 1, 2]
    assert_single_predictions(predictor, inputs, predictions)
    max_batch_size = 0
    with pytest.raises(CT2Error, match="out of memory"):
        predictor.predict(inputs)


@OUTPUT_MODES
@pytest.mark.parametrize(
    ("data", "caption", "cause"),
    [
        (encode_image(PAGES[9], "PNG")[:900], "", "cut short"),
        (encode_tiff_with_corrupt_page(PAGES[9:], 1), "", "damaged"),
        (encode_pages(PAGES[9:]), "?!", "no words"),
    ],
    ids=["truncated", "corrupt-page", "invalid-caption"],
)
def test_a_bad_photo_fails_alone(tiny_model, tmp_path, photos_per_shard, data, caption, cause):
    predictor, shapes = load_batched_predictor(tiny_model)
    pages = {"0.tif": PAGES[:2], "2.tif": PAGES[2:5], "3.tif": PAGES[5:6], "4.tif": PAGES[6:8]}
    files = {name: encode_pages(group) for name, group in pages.items()} | {"1.tif": data}
    job = create_job(tmp_path, None, predictor.info, photos_per_shard)
    causes, outputs = run_job(job, files, predictor, {"1.tif": caption})
    assert list(causes) == ["1.tif"]
    assert cause in causes["1.tif"]
    assert max(shapes)[0] > 1
    assert_own_pixels(tiny_model, outputs, pages)


@OUTPUT_MODES
def test_a_file_with_too_many_pages_for_its_format_fails_alone(
    tiny_model, tmp_path, photos_per_shard
):
    predictor, _ = load_batched_predictor(tiny_model)
    pages = {f"{index}.tif": [PAGES[index]] for index in (0, 2, 3, 4)}
    files = {name: encode_pages(group) for name, group in (pages | {"1.tif": PAGES[9:]}).items()}
    job = create_job(tmp_path, BatchOptions(format="bmp"), predictor.info, photos_per_shard)
    causes, outputs = run_job(job, files, predictor)
    assert list(causes) == ["1.tif"]
    assert "3 pages" in causes["1.tif"]
    assert_own_pixels(tiny_model, outputs, pages)


@pytest.mark.parametrize(
    ("photos_per_shard", "output_name", "failed_names"),
    [(None, "1.tif", ["1.tif"]), (2, "colorized-000000.tar", ["0.tif", "1.tif"])],
)
@pytest.mark.parametrize("blocked_path", ["temporary", "final"])
def test_an_output_that_cannot_be_created_fails_alone(
    tiny_model, tmp_path, photos_per_shard, output_name, failed_names, blocked_path
):
    predictor, _ = load_batched_predictor(tiny_model)
    pages = {f"{index}.tif": PAGES[3 * index : 3 * index + 3] for index in range(4)}
    job = create_job(tmp_path, None, predictor.info, photos_per_shard)
    temporary_path = (job.destination / output_name).create_temporary_path()
    (temporary_path if blocked_path == "temporary" else tmp_path / "out" / output_name).mkdir()
    causes, outputs = run_job(job, {name: encode_pages(pages[name]) for name in pages}, predictor)
    assert sorted(causes) == failed_names
    assert_own_pixels(tiny_model, outputs, {name: pages[name] for name in pages.keys() - causes})


@OUTPUT_MODES
def test_each_photo_is_decoded_once(tiny_model, tmp_path, monkeypatch, photos_per_shard):
    predictor, shapes = load_batched_predictor(tiny_model)
    iter_pages, decoded = Photo.iter_pages, []

    def record_pages(photo):
        for page in iter_pages(photo):
            decoded.append(page.pixels.tobytes())
            yield page

    monkeypatch.setattr(Photo, "iter_pages", record_pages)
    files = {f"{index}.tif": encode_pages(PAGES[2 * index : 2 * index + 2]) for index in range(5)}
    run_job(create_job(tmp_path, None, predictor.info, photos_per_shard), files, predictor)
    assert decoded == [page.tobytes() for page in PAGES[:10]]
    assert [shape[0] for shape in shapes] == [4, 4, 2]


@OUTPUT_MODES
@pytest.mark.parametrize("error_class", [RuntimeError, ValueError])
def test_a_predictor_error_fails_its_batch_and_leaves_no_file(
    tiny_model, tmp_path, photos_per_shard, error_class
):
    predictor, _ = load_batched_predictor(tiny_model)
    hook = Mock(side_effect=[error_class("injected"), None])
    predictor.network.encoder.register_forward_hook(hook)
    pages = {f"{index}.tif": [PAGES[index]] for index in range(8)}
    job = create_job(tmp_path, None, predictor.info, photos_per_shard)
    causes, outputs = run_job(job, {name: encode_pages(pages[name]) for name in pages}, predictor)
    assert sorted(causes) == list(pages)[:4]
    assert all("injected" in cause for cause in causes.values())
    assert len(read_files(tmp_path / "out")) == (1 if photos_per_shard else 4)
    assert_own_pixels(tiny_model, outputs, {name: pages[name] for name in list(pages)[4:]})
    pending, *_ = plan_outputs(job, list_files(job.destination.parent / "in"))
    assert [entry.name for output in pending for entry in output.entries] == list(pages)[:4]


def test_a_photo_that_was_unreadable_is_added_to_its_shard(tiny_model, tmp_path):
    predictor, _ = load_batched_predictor(tiny_model)
    job, source = create_job(tmp_path, None, predictor.info, 4), tmp_path / "in"
    for name in "ab":
        (source / name).mkdir(parents=True)
        PAGES[0].save(source / name / "0.png")
    entries = list_files(parse_location(source))

    def list_statuses():
        outcomes = run_batch(job, entries, lambda outputs: write_outputs(job, outputs, predictor))
        return [outcome.status for outcome in outcomes]

    (source / "b").rename(source / "unmounted")  # the file's stamp stays the same
    assert list_statuses() == ["new", "failed"]
    assert list_statuses() == ["unchanged", "failed"]
    (source / "unmounted").rename(source / "b")
    assert list_statuses() == ["replaced", "replaced"]
