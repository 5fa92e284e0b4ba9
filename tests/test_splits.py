"""Near-duplicate groups, the split, the causes of rejection and metadata removal, without Ray."""

import io
import shutil
import struct
import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from skimage.color import lab2rgb
from skimage.util import img_as_ubyte
from support import create_photo, create_scene, encode_image

from ct2.data import manifest
from ct2.data.near_duplicates import MAX_DISTANCE, group_hashes
from ct2.data.prepare import decode_jpeg, prepare_photo
from ct2.data.selection import SelectionRules, retain_val_files, select_photos


def create_rows(photos, **columns):
    """`photos` are (source, seed, variant). The variants of a seed are near-duplicates."""

    def create_row(index, source, seed, variant):
        bits = int.from_bytes(np.random.default_rng(seed).bytes(32)) ^ (1 << variant)
        content = np.random.default_rng([seed, variant, 1]).bytes(16).hex()
        row = {"source": source, "name": f"{index:03d}.jpg", "size": 1, "colorfulness": 30.0}
        return row | {"content": content, "perceptual_hash": f"{bits:064x}"}

    rows = manifest.to_table(create_row(index, *photo) for index, photo in enumerate(photos))
    return rows.to_pandas().assign(seed=[seed for _, seed, _ in photos], **columns)


def get_kept_seeds(rows, split):
    return sorted(rows.loc[manifest.get_kept_rows(rows, split).index, "seed"])


def group_files(files):
    hashes = b"".join(bytes.fromhex(prepare_photo(file, 512).perceptual_hash) for file in files)
    return group_hashes(np.frombuffer(hashes, np.uint8).reshape(len(files), -1)).tolist()


def test_resaved_copies_share_a_group_and_different_photos_do_not():
    files = []
    for seed in range(3):
        photo = create_photo(seed, 420, 300)
        copies = photo.resize((140, 100)), photo.resize((1400, 1000)), photo.convert("L")
        files += [encode_image(photo, "PNG"), encode_image(photo, quality=25)]
        files += map(encode_image, copies)
    assert group_files(files) == [0] * 5 + [5] * 5 + [10] * 5
    assert group_files([encode_image(create_scene(seed)) for seed in range(60)]) == list(range(60))


def test_the_stored_hashes_are_stable():
    prepared = prepare_photo(encode_image(create_scene(0), "PNG"), 512)
    assert prepared.content == "ab09e8139a4f81bd84839ec588725183"
    assert (
        prepared.perceptual_hash
        == "f153ab613719f7f49c083100c2edefa77b10d6bbf714068abc53f4ab4ad4dd56"
    )


def test_groups_equal_those_of_an_all_pairs_comparison():
    rng = np.random.default_rng(0)
    originals = rng.integers(0, 256, (2000, 32), np.uint8)
    distances = np.tile([0, 9, MAX_DISTANCE, MAX_DISTANCE + 1], 500)
    flips = rng.permuted(np.arange(256) < distances[:, None], axis=1)
    labels = group_hashes(np.concatenate([originals, originals ^ np.packbits(flips, axis=1)]))
    expected = np.arange(2000) + np.where(distances <= MAX_DISTANCE, 0, 2000)
    assert labels.tolist() == [*range(2000), *expected]


def test_many_similar_hashes_form_one_group():
    """They are 5 × 10⁹ matching pairs."""
    hashes = np.zeros((100_000, 32), np.uint8)
    hashes[:, :3] = np.random.default_rng(0).integers(0, 256, (len(hashes), 3))
    assert not group_hashes(hashes).any()


PHOTOS = st.tuples(st.sampled_from(["train", "val"]), st.integers(0, 15), st.integers(0, 2))
TRAIN_PHOTOS = st.tuples(st.just("train"), st.integers(0, 15), st.integers(0, 5))


@settings(max_examples=20)
@given(st.lists(PHOTOS, min_size=1))
def test_every_photo_is_kept_once_or_rejected_with_a_cause(photos):
    rows = create_rows(photos, colorfulness=[seed % 4 * 10.0 for _, seed, _ in photos])
    rows = select_photos(rows, SelectionRules(None, min_colorfulness=10))
    val = {seed for source, seed, _ in photos if source == "val"}
    train = [seed for _, seed, _ in set(photos) if seed % 4 and seed not in val]
    assert get_kept_seeds(rows, "train") == sorted(train)
    assert get_kept_seeds(rows, "val") == sorted(seed for seed in val if seed % 4)
    assert len(rows) == len(photos)
    assert ((rows["status"] == "kept") == (rows["cause"] == "")).all()


@settings(max_examples=20)
@given(st.lists(TRAIN_PHOTOS, min_size=1), st.lists(TRAIN_PHOTOS, min_size=1))
def test_a_group_has_one_split_and_keeps_it_as_photos_are_added(photos, added):
    rules = SelectionRules(0.4)
    small = select_photos(create_rows(photos), rules)
    large = select_photos(create_rows(photos + added), rules, previous=small)
    assert (pd.concat([small, large]).groupby("seed")["split"].nunique() == 1).all()


def test_copies_do_not_change_the_validation_share():
    rows = create_rows([("train", seed, variant) for seed in range(400) for variant in range(4)])
    assert 80 < len(get_kept_seeds(select_photos(rows, SelectionRules(0.25)), "val")) < 120


@pytest.mark.parametrize(("source", "val_share"), [("train", 0.999), ("val", None)])
def test_a_copy_of_a_trained_photo_is_not_validated_on_after_its_removal(source, val_share):
    trained = create_rows([("train", 0, 0), ("train", 1, 0)])
    trained.loc[1, "perceptual_hash"] = ""  # as an earlier release wrote it
    photos = [(source, 0, 1), ("train", 1, 0), (source, 1, 1), (source, 2, 0)]
    rows = select_photos(create_rows(photos), SelectionRules(val_share), trained)
    assert get_kept_seeds(rows, "val") == [2]
    assert get_kept_seeds(rows, "train") == ([0, 1, 1] if val_share else [1])


@pytest.mark.parametrize(("minimum", "expected"), [(0, [1, 2]), (10, [2]), (40, [2])])
def test_gray_photos_leave_validation_under_any_min_colorfulness(minimum, expected):
    rows = create_rows([("val", seed, 0) for seed in range(3)], colorfulness=[1.0, 5.0, 20.0])
    assert get_kept_seeds(select_photos(rows, SelectionRules(None, minimum)), "val") == expected


def test_validation_keeps_the_largest_copy_and_val5k_one_of_each_photo():
    rows = create_rows([("val", 0, 0), ("val", 0, 1), ("val", 0, 1), ("val", 1, 0), ("val", 1, 0)])
    rows = rows.assign(width=[5, 9, 9, 9, 9], height=9, colorfulness=[30.0, 30, 30, 0, 0])
    rows = select_photos(rows, SelectionRules(None))
    causes = ["near-duplicate: of 001.jpg", "", "duplicate: of 001.jpg", "near-gray", "near-gray"]
    assert rows["cause"].tolist() == causes
    retain_val_files(rows, 6)
    assert manifest.is_stored(rows).sum() == 1
    retain_val_files(rows, 5)
    assert manifest.is_stored(rows).tolist() == [True, True, False, True, False]


def test_min_color_variation_rejects_a_toned_training_photo():
    sepia = ImageOps.colorize(create_photo().convert("L"), "black", "white", mid="#a06e3c")
    prepared = [prepare_photo(encode_image(image), 512) for image in (sepia, create_photo(3))]
    rows = manifest.to_table({"source": "train"} | p._asdict() for p in prepared).to_pandas()
    rows["name"] = ["a.jpg", "b.jpg"]
    assert select_photos(rows, SelectionRules(None, 10))["cause"].tolist() == ["", ""]
    causes = select_photos(rows, SelectionRules(None, 10, min_color_variation=4))["cause"]
    assert causes.tolist() == ["low color variation", ""]


def test_min_hue_spread_rejects_a_single_hue_photo_that_is_not_toned():
    lab = np.full((64, 64, 3), 60.0)
    lab[..., 1:] = np.linspace(0, 1, 64)[:, None] * [20, 45]  # the chroma does not follow L*
    images = Image.fromarray(img_as_ubyte(lab2rgb(lab))), create_photo(3)
    prepared = [prepare_photo(encode_image(image), 512) for image in images]
    rows = manifest.to_table({"source": "train"} | p._asdict() for p in prepared).to_pandas()
    rows["name"] = ["a.jpg", "b.jpg"]
    rules = SelectionRules(None, min_color_variation=4, min_hue_spread=10)
    assert select_photos(rows, rules)["cause"].tolist() == ["single hue", ""]


@settings(max_examples=20)
@given(st.integers(1, 60), st.integers(1, 20))
def test_each_photo_is_in_one_shard_whatever_the_order(count, per_shard):
    rows = create_rows([("train", seed, 0) for seed in range(count)])
    shards = manifest.assign_shards(rows, per_shard)
    assert max(map(len, shards)) <= per_shard
    assert sorted(pd.concat(shards)["name"]) == sorted(rows["name"])
    assert pd.concat(shards).equals(pd.concat(manifest.assign_shards(rows[::-1], per_shard)))


def build_segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def add_private_metadata(image, **options):
    """Returns a JPEG that has the word `secret` in every location that can hold metadata."""
    exif, thumbnail = Image.Exif(), encode_image(image.resize((8, 8)), comment="secret")
    exif[315] = "secret"
    exif.get_ifd(0x8825).update({1: "N", 2: (48.0, 51.0, 30.0)})
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    metadata = {"exif": exif, "xmp": b"<secret/>", "comment": "secret", "icc_profile": profile}
    extra = build_segment(0xED, b"Photoshop 3.0\0secret")
    extra += build_segment(0xE0, b"JFXX\0\x10" + thumbnail)
    jpeg = encode_image(image, extra=extra, **metadata, **options)
    last_scan = jpeg.rindex(b"\xff\xda")
    return jpeg[:last_scan] + build_segment(0xFE, b"secret") + jpeg[last_scan:] + thumbnail


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"keep_rgb": True}],
    ids=["baseline", "progressive", "restarts", "adobe"],
)
def test_a_stored_jpeg_has_no_metadata_and_the_same_pixels(mode, options):
    image = create_photo().convert(mode)
    original = add_private_metadata(image, **options)
    stored = prepare_photo(original, 512).jpeg
    assert b"secret" not in stored + prepare_photo(original, 32).jpeg
    assert np.array_equal(decode_jpeg(stored), decode_jpeg(original))
    assert len(stored) == len(encode_image(image, **options))
    assert len(Image.open(io.BytesIO(stored)).applist) == 1


@pytest.mark.skipif(not shutil.which("exiftool"), reason="exiftool is not installed")
def test_exiftool_finds_no_metadata_in_a_stored_jpeg():
    def list_groups(jpeg):
        command = ["exiftool", "-G1", "-a", "-u", "-"]
        output = subprocess.run(command, input=jpeg, capture_output=True, check=True).stdout
        return {line.split()[0] for line in output.decode().splitlines()}

    original = add_private_metadata(create_photo())
    assert {"[GPS]", "[IFD0]"} <= list_groups(original)
    expected = {"[ExifTool]", "[System]", "[File]", "[JFIF]", "[Composite]"}
    assert list_groups(prepare_photo(original, 512).jpeg) <= expected
