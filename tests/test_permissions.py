"""An output is no more readable than its source, and a read-only destination is one error."""

import os
import re
import stat
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import create_job, create_photo, create_tar, encode_image, write_scenes

from ct2.batch.permissions import restrict_permissions
from ct2.data.sources import expand_containers, list_files
from ct2.stages.infer.manifest import publish_manifest
from ct2.storage import parse_location


@pytest.fixture(autouse=True)
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_outputs_follow_the_modes_of_their_sources(run_cli, tiny_model, tmp_path):
    modes = {0o600: 0o600, 0o640: 0o640, 0o644: 0o644, 0o400: 0o600, 0o777: 0o644}
    source = write_scenes(tmp_path / "in", modes, "L")
    for mode in modes:
        (source / f"scene.{mode}.jpg").chmod(mode)
    (source / "a.tar").write_bytes(create_tar({"b.jpg": encode_image(create_photo())}))
    (source / "a.tar").chmod(0o600)
    command = "colorize", source, "-o", tmp_path / "out", "--model", tiny_model
    run_cli(*command)
    assert {mode: get_mode(tmp_path / f"out/scene.{mode}.jpg") for mode in modes} == modes
    assert get_mode(tmp_path / "out/a/b.jpg") == 0o600

    (source / f"scene.{0o644}.jpg").chmod(0o600)
    assert "5 unchanged" in run_cli(*command)
    assert get_mode(tmp_path / f"out/scene.{0o644}.jpg") == 0o600


@pytest.mark.parametrize(("directory_mode", "expected"), [(0o700, 0o600), (0o750, 0o640)])
def test_a_private_directory_makes_the_output_private(public_directory, directory_mode, expected):
    (public_directory / "private").mkdir(directory_mode)
    source, output = public_directory / "private/a", public_directory / "b"
    source.touch()
    output.touch()
    restrict_permissions(output, [parse_location(source)])
    assert get_mode(output) == expected


@pytest.mark.parametrize(
    ("private_path", "mode", "expected"),
    [
        ("in", 0o755, 0o644),
        ("out", 0o711, 0o600),
        ("in/a", 0o750, 0o640),
        ("in/b.tar", 0o600, 0o600),
    ],
)
def test_the_manifest_reveals_no_private_name(public_directory, private_path, mode, expected):
    source = write_scenes(public_directory / "in/a", [0]).parent
    (source / "b.tar").write_bytes(create_tar({"c.jpg": b""}))
    (public_directory / "out").mkdir()
    (public_directory / private_path).chmod(mode)
    entries = expand_containers(list_files(parse_location(source)))
    name = publish_manifest(create_job(public_directory), entries, b"manifest")
    assert get_mode(public_directory / "out" / name) == expected


@pytest.fixture
def public_directory():
    """Unlike `tmp_path`, it has no ancestor that is closed to other users."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second group")
@pytest.mark.parametrize(("can_chown", "expected"), [(True, 0o640), (False, 0o600)])
def test_group_access_goes_only_to_the_group_of_the_source(
    tmp_path, monkeypatch, can_chown, expected
):
    source, output = tmp_path / "a", tmp_path / "b"
    source.touch(0o640)
    output.touch()
    os.chown(source, -1, 1234)
    if not can_chown:
        monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    restrict_permissions(output, [parse_location(source)])
    assert (get_mode(output), output.stat().st_gid == 1234) == (expected, can_chown)


@pytest.mark.parametrize(
    "command", ["colorize in -o {}", "infer --infer.source in --infer.dest {}"]
)
@pytest.mark.parametrize("destination", ["out", "out/new"])
def test_a_read_only_destination_is_one_error_before_any_work(tmp_path, command, destination):
    write_scenes(tmp_path / "in", range(3), "L")
    (tmp_path / "out").mkdir(0o555)
    # Root ignores modes unless it drops this capability.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    arguments = [*prefix, "ct2", *command.format(destination).split()]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"ct2: error: cannot write to \S+: \S+/out is read-only\n", result.stderr)
