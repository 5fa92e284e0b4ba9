"""`ct2 colorize` on many files: output names, resuming and overwrite protection."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from support import create_photo, create_tar, encode_image, read_files, write_scenes

from ct2 import Colorizer


@pytest.fixture
def colorize(run_cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "in", range(3), "L")
    return lambda *args, status=0: run_cli("colorize", *args, "--model", tiny_model, status=status)


def list_file_names(directory):
    return sorted(read_files(directory))


def test_a_tree_is_mirrored_and_a_bad_file_fails_alone(colorize, tmp_path, tiny_model):
    source = tmp_path / "in"
    (source / "deep").mkdir()
    create_photo().convert("L").save(source / "deep/a.png")
    create_photo(1).save(source / "deep/a.tif")
    for name in ("Thumbs.db", "._photo.jpg", "broken.jpg"):
        (source / name).write_bytes(b"junk")
    output = colorize("in", "-o", "out", "--format", "png", status=1)
    assert "failed: broken.jpg" in output
    assert "4 new, 0 replaced, 0 unchanged, 1 kept, 1 failed, 2 skipped" in output
    assert list_file_names(tmp_path / "out")[:3] == ["deep/a.png", "deep/a.tif.png", "scene.0.png"]
    assert np.array_equal(Image.open("out/deep/a.png"), Colorizer.load(tiny_model)("in/deep/a.png"))


def test_only_changed_photos_or_options_are_colorized_again(colorize, tmp_path):
    colorize("in", "-o", "in/out")
    assert "0 new, 0 replaced, 3 unchanged" in colorize("in", "-o", "in/out")
    changed = tmp_path / "in/scene.0.jpg"
    stat = changed.stat()
    changed.write_bytes(encode_image(create_photo().convert("L")))
    os.utime(changed, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (tmp_path / "in/scene.1.jpg").touch()
    assert "0 new, 1 replaced, 2 unchanged" in colorize("in", "-o", "in/out")
    assert "3 replaced" in colorize("in", "-o", "in/out", "--saturation", 0.5)


def test_an_input_is_never_overwritten_and_a_foreign_file_requires_overwrite(colorize, tmp_path):
    original = (tmp_path / "in/scene.0.jpg").read_bytes()
    (tmp_path / "link").symlink_to("in")
    assert "is an input" in colorize("in/scene.0.jpg", "-o", "link/", "--overwrite", status=1)
    assert "source itself" in colorize("in", "-o", "link", "--overwrite", status=2)
    assert (tmp_path / "in/scene.0.jpg").read_bytes() == original

    colorize("in/scene.0.jpg", "-o", "new.jpg")
    (tmp_path / "new.jpg").write_bytes(b"retouched")
    assert "not as ct2 wrote it" in colorize("in/scene.1.jpg", "-o", "new.jpg", status=1)
    assert (tmp_path / "new.jpg").read_bytes() == b"retouched"
    assert "1 replaced" in colorize("in/scene.1.jpg", "-o", "new.jpg", "--overwrite")


def test_tar_members_stay_inside_the_destination(colorize, tmp_path):
    members = ["../../up.jpg", f"{tmp_path}/root.jpg", "twice.jpg", "twice.jpg"]
    (tmp_path / "a.tar").write_bytes(
        create_tar([(name, encode_image(create_photo())) for name in members])
    )
    colorize("a.tar", "-o", "x/y/out")
    assert len(list_file_names(tmp_path / "x/y/out")) == 4
    assert len(list_file_names(tmp_path)) == 4 + 3 + 1


def test_a_batch_killed_at_random_moments_gives_the_bytes_of_an_unbroken_one(
    colorize, tmp_path, tiny_model
):
    write_scenes(tmp_path / "in", range(500), "L")
    command, mtimes = ["ct2", "colorize", "in", "-o", "out", "--model", tiny_model], {}
    for delay in np.random.default_rng(0).uniform(0, 0.05, 3):
        process, done_count = subprocess.Popen(command), len(mtimes)
        while len(list(tmp_path.glob("out/*.jpg"))) == done_count:
            assert process.poll() is None
            time.sleep(0.005)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/*.jpg")} | mtimes
    assert 0 < len(mtimes) < 500
    summary = f"{500 - len(mtimes)} new, 0 replaced, {len(mtimes)} unchanged"
    assert summary in colorize("in", "-o", "out")
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}
    colorize("in", "-o", "unbroken")
    assert read_files(tmp_path / "out") == read_files(tmp_path / "unbroken")


def test_a_batch_of_mixed_shapes_gives_each_photo_its_single_result(colorize, tmp_path, tiny_model):
    sizes = [(96, 72), (72, 96), (96, 72), (200, 50), (96, 72), (64, 64)]
    (tmp_path / "mixed").mkdir()
    for seed, size in enumerate(sizes):
        create_photo(seed, *size).save(f"mixed/{seed}.png")
    assert "6 new" in colorize("mixed", "-o", "out", "--recolor")
    colorizer = Colorizer.load(tiny_model)
    for seed in range(len(sizes)):
        assert np.array_equal(Image.open(f"out/{seed}.png"), colorizer(f"mixed/{seed}.png"))


@pytest.mark.parametrize(
    ("source", "status", "stderr"), [("scene.0.jpg", 0, ""), ("none.jpg", 2, "ct2: error: .*\n")]
)
def test_the_process_prints_only_its_own_messages(tmp_path, tiny_model, source, status, stderr):
    write_scenes(tmp_path, [0])
    command = ["ct2", "colorize", source, "-o", "new.jpg", "--model", tiny_model]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == status
    assert re.fullmatch(stderr, result.stderr)
    assert ("1 new" in result.stdout) == (status == 0)


def test_colorize_imports_no_optional_dependency(tmp_path):
    create_photo().save(tmp_path / "a.jpg")
    extras = ["ray", "mlflow", "pandas", "matplotlib", "skimage", "scipy", "transformers"]
    code = f"import sys; sys.modules |= dict.fromkeys({extras}); from ct2.cli import main\n"
    code += "assert main(['colorize', 'a.jpg', '-o', 'b.jpg']) == 0; main(['run', 'quickstart'])"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert Image.open(tmp_path / "b.jpg").size == create_photo().size
    assert 'pip install ".[pipeline]"' in result.stderr


@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        ("model.safetensors", lambda data: data[:-9], "truncated"),
        (
            "model.json",
            lambda data: data.replace(b'"depth": 2', b'"depth": 3'),
            "does not match its architecture",
        ),
        ("model.json", lambda data: data.replace(b'_version": ', b'_version": 9'), "newer ct2"),
        ("model.json", lambda data: data[:99], "is corrupt"),
    ],
)
def test_a_corrupt_model_is_an_error(run_cli, tiny_model, tmp_path, file, corrupt, message):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / file).write_bytes(corrupt((model / file).read_bytes()))
    create_photo().save(tmp_path / "a.jpg")
    command = "colorize", tmp_path / "a.jpg", "-o", tmp_path / "b.jpg", "--model", model
    assert message in run_cli(*command, status=1)
    assert not (tmp_path / "b.jpg").exists()


def test_decoders_print_nothing_for_corrupt_files(tmp_path, tiny_model):
    (tmp_path / "in").mkdir()
    tiff = bytearray(encode_image(create_photo(), "TIFF", compression="tiff_lzw"))
    tiff[100:400] = b"\xff" * 300  # libtiff reports this on file descriptor 2
    (tmp_path / "in/corrupt.tif").write_bytes(tiff)
    (tmp_path / "in/huge.pgm").write_bytes(b"P5 20000 20000 255 ")  # Pillow warns about this
    command = ["ct2", "colorize", "in", "-o", "out", "--model", tiny_model]
    outputs = [
        subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        for env in ({}, {"CT2_TRACEBACK": "1"})
    ]
    assert "2 failed" in outputs[0].stdout
    assert outputs[0].stderr == ""
    assert "DecompressionBombWarning" in outputs[1].stderr
    assert "Using code not yet in table" in outputs[1].stderr
