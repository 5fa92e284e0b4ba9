"""No result is lost or disowned: other sources, moves, corrections, names and concurrent runs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import create_photo, read_files, write_scenes

from ct2.batch.naming import assign_names, propose_names
from ct2.batch.receipts import Receipt
from ct2.batch.selection import compute_source_id
from ct2.data.entry import Entry, EntryKind
from ct2.storage import parse_location


@pytest.fixture
def colorize(run_cli, caption_model, tmp_path, monkeypatch):
    """Sources `a` and `b` hold different gray photos under the same names."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(f"{d}/{n}" for d in "ab" for n in ("0.jpg", "1.jpg", "s/2.jpg")):
        write_photo(name, seed)

    def run_command(command, status=0):
        return run_cli("colorize", *command.split(), "--model", caption_model, status=status)

    return run_command


def write_photo(name, seed):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    create_photo(seed).convert("L").save(name)


def read_outputs(name="out"):
    return read_files(Path(name))


@pytest.mark.parametrize(
    "command", ["b -o out", "b/0.jpg -o out/0.jpg", "b/s -o out/s", "b/0.jpg b/1.jpg -o out"]
)
def test_another_source_replaces_a_result_only_with_overwrite(colorize, command):
    colorize("a -o out")
    before = read_outputs()
    assert "is the result of another source" in colorize(command, status=1)
    assert read_outputs() == before
    assert "0 failed" in colorize(f"{command} --overwrite")
    assert read_outputs() != before
    assert "is the result of another source" in colorize("a -o out", status=1)


def test_a_symlink_that_now_leads_to_another_source_replaces_nothing(colorize):
    Path("current").symlink_to("a")
    colorize("current -o out")
    Path("current").unlink()
    Path("current").symlink_to("b")
    assert "3 failed" in colorize("current -o out", status=1)


def test_ownership_survives_moving_the_source_and_the_destination(colorize, monkeypatch, tmp_path):
    colorize("a -o out")
    shutil.copytree("a", "elsewhere/a")
    shutil.copytree("out", "elsewhere/out", copy_function=shutil.copy)
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty-cache"))
    assert "0 new, 0 replaced, 3 unchanged" in colorize("a -o out")
    write_photo("a/0.jpg", 50)
    assert "0 new, 1 replaced, 2 unchanged" in colorize("a -o out")
    assert "3 replaced" in colorize("a -o out --saturation 2")


@pytest.mark.parametrize(
    "command",
    ["a/0.jpg -o out/0.jpg", "a/s/2.jpg -o out/s/2.jpg", "a/s -o out/s", "a/0.jpg -o out/"],
)
def test_ownership_does_not_depend_on_how_the_destination_is_spelled(colorize, command):
    colorize("a -o out")
    assert "0 new, 0 replaced, 1 unchanged" in colorize(command)
    shutil.rmtree("out")
    colorize(command)
    assert "2 new, 0 replaced, 1 unchanged" in colorize("a -o out")
    assert "3 replaced" in colorize("a -o out --saturation 2")


@pytest.mark.parametrize("batch", ["a -o out", "a/0.jpg a/1.jpg a/s -o out"])
@pytest.mark.parametrize(
    "correction",
    [
        "a/0.jpg -o out/0.jpg --caption red",
        "a/s/2.jpg -o out/s/2.jpg --caption red",
        "a/1.jpg -o out/ --saturation 3",
        "a/s -o out/s --saturation 3",
    ],
)
def test_a_correction_survives_the_batch_unless_overwritten(colorize, batch, correction):
    colorize(batch)
    plain = read_outputs()
    assert "1 unchanged" in colorize(correction.partition(" --")[0])
    assert "1 replaced" in colorize(correction)
    corrected = read_outputs()
    for _ in range(2):
        assert "0 replaced, 2 unchanged, 1 kept" in colorize(batch)
    assert read_outputs() == corrected != plain
    assert "2 replaced, 0 unchanged, 1 kept" in colorize(f"{batch} --size 32")
    assert "1 replaced" in colorize(f"{correction} --size 48")
    assert "3 replaced" in colorize(f"{batch} --overwrite")
    assert read_outputs() == plain


def test_a_correction_made_before_the_batch_of_one_photo_survives(colorize):
    colorize("a/s/2.jpg -o out/2.jpg --caption red")
    assert "0 replaced, 0 unchanged, 1 kept" in colorize("a/s -o out")


def test_a_caption_from_a_file_survives_a_run_without_it(colorize):
    for name in "01":
        Path(f"{name}.csv").write_text(f"file,caption\n{name}.jpg,a red hat\n")
    colorize("a -o out")
    assert "1 replaced, 2 unchanged" in colorize("a -o out --captions 0.csv")
    assert "1 replaced, 1 unchanged, 1 kept" in colorize("a -o out --captions 1.csv")
    assert "0 replaced, 1 unchanged, 2 kept" in colorize("a -o out")


def test_a_growing_list_of_files_is_not_a_correction(colorize):
    colorize("a/0.jpg a/1.jpg -o out --saturation 2")
    assert "1 new, 2 replaced" in colorize("a/0.jpg a/1.jpg a/s/2.jpg -o out --saturation 3")


def test_a_name_stays_with_its_photo(colorize):
    colorize("a -o out --format png")
    before = read_outputs()
    write_photo("a/0.png", 7)
    write_photo("a/1.tif", 8)
    assert "2 new, 0 replaced, 3 unchanged" in colorize("a -o out --format png")
    after = read_outputs()
    assert after.keys() - before.keys() == {"0~2.png", "1.tif.png"}
    assert after.items() >= before.items()
    os.remove("a/1.jpg")
    os.rename("a", "moved")
    assert "0 new, 0 replaced, 4 unchanged" in colorize("moved -o out --format png")
    assert read_outputs() == after


def test_a_dng_gets_the_name_of_a_tiff(colorize):
    create_photo().save("scan.dng", "TIFF")
    colorize("scan.dng -o out/")
    assert list(read_outputs()) == ["scan.dng.tif"]


def test_equal_file_names_keep_their_outputs_in_any_order(colorize):
    colorize("a/0.jpg b/0.jpg -o out")
    assert "2 unchanged" in colorize("b/0.jpg a/0.jpg -o out")


NAMES = ["a.jpg", "A.jpg", "a.png", "a.tif", "a.jpg.png", "a~2.jpg", "a~2.png", "a", "d/a.jpg"]


@given(st.lists(st.sets(st.sampled_from(NAMES)), max_size=5), st.sampled_from([None, ".png"]))
def test_every_name_is_unique_and_permanent_as_the_source_changes(listings, suffix):
    receipts, given_names = {}, {}
    for listing in listings:
        photos = [
            Entry(name, parse_location(f"/source/{name}"), "", 0, 0, EntryKind.PHOTO)
            for name in sorted(listing)
        ]
        names = assign_names(photos, propose_names(photos, suffix), receipts)
        for photo, name in zip(photos, names, strict=True):
            assert given_names.setdefault(photo.name, name) == name
            identity = compute_source_id(photo), photo.file.name
            receipts[name] = [Receipt(name, *[""] * 5, [], "", *identity)]
        assert len({name.casefold() for name in given_names.values()}) == len(given_names)


@pytest.mark.parametrize("format", ["jpg", "bmp"])
def test_outputs_inside_the_source_are_never_inputs(colorize, format):
    create_photo().save("a/color.png")  # passed through, and so without the XMP mark
    for _ in range(2):
        for destination in ("a/x", "a/y"):
            colorize(f"a -o {destination} --format {format}")
    assert len(read_outputs("a/x")) == len(read_outputs("a/y")) == 4
    shutil.copytree("a", "copy", copy_function=shutil.copy)
    assert "skipped 8: an output of ct2" in colorize("copy -o out --recolor")


def test_an_output_without_its_receipt_is_recognized_by_its_mark(colorize):
    colorize("a/0.jpg -o out/")
    shutil.copy("out/0.jpg", "a/stray.jpg")
    assert "skipped 1: an output of ct2 (stray.jpg)" in colorize("a -o new --recolor")
    assert "1 new" in colorize("a/stray.jpg -o again.jpg")


def test_an_output_beside_its_source_can_be_written_again(colorize):
    colorize("a/s -o a")
    assert "1 replaced" in colorize("a/s -o a --saturation 2")
    assert "skipped 1: an output of ct2 (2.jpg)" in colorize("a -o out")


def test_concurrent_runs_own_all_their_files(colorize, tiny_model, run_cli):
    write_scenes(Path("p"), range(60), "L")
    write_scenes(Path("q"), range(60, 120), "L")
    commands = [["colorize", source, "-o", "out", "--model", tiny_model] for source in "ppq"]
    processes = [subprocess.Popen(["ct2", *command]) for command in commands]
    assert [process.wait() for process in processes] == [0, 0, 0]
    for command in commands:
        assert "60 unchanged" in run_cli(*command)


@pytest.mark.parametrize("format", ["jpg", "bmp"])
def test_a_short_write_leaves_no_file(colorize, caption_model, format):
    """The file size limit cuts a write short without an error, as a full disk does."""
    create_photo(0, 150, 110).save("photo.png")
    command = ["ct2", "colorize", "photo.png", "--model", caption_model, "--format", format, "-o"]
    colorize(f"photo.png --format {format} -o whole/")
    [size] = map(len, read_outputs("whole").values())
    result = subprocess.run(
        ["prlimit", f"--fsize={size - 50}", *command, "out/"], capture_output=True
    )
    assert result.returncode == 1
    assert b"File too large" in result.stdout
    assert read_outputs() == {}
