"""Reading caption files, and matching their names to photos."""

import gzip
import json

import pytest
from support import create_tar

from ct2.captions.files import read_captions
from ct2.captions.words import normalize_caption
from ct2.data import sources
from ct2.data.captioned import (
    NO_PHOTO,
    attach_first_captions,
    match_training_captions,
    unpack_captions,
)
from ct2.errors import UsageError
from ct2.storage import parse_location

ROWS = [("a.jpg", "A red car, parked"), ("a.jpg", "Un café"), ("b c.jpg", "Blue")]
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 7, "file_name": "b c.jpg"}],
    "annotations": [{"image_id": 1 if n == "a.jpg" else 7, "caption": c} for n, c in ROWS],
}
FILES = {
    "coco.json": json.dumps(COCO),
    "authors.json": json.dumps({"a.jpg": [ROWS[0][1], ROWS[1][1]], "b c.jpg": ["Blue"]}),
    "lines.jsonl": "".join(json.dumps({"file_name": n, "text": c}) + "\n\n" for n, c in ROWS),
    "excel.csv": "\ufeffFile, Caption ,\r\n"
    + "".join(f'{n}, "{c}",\r\n' for n, c in ROWS)
    + ",,\r\n",
    "german.csv": "file;caption\n" + "".join(f"{n};{c}\n" for n, c in ROWS),
    "tabs.tsv": "image\tcaption\r" + "".join(f"{n}\t{c}\r" for n, c in ROWS),
    "Flickr8k.token.txt": f"a.jpg#0\t{ROWS[0][1]}\r\na.jpg#1  {ROWS[1][1]}\r\nb c.jpg#0\tBlue",
}


@pytest.mark.parametrize("name", FILES)
def test_every_caption_file_format_gives_the_same_captions(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    expected = {"a.jpg": ["A red car, parked", "Un café"], "b c.jpg": ["Blue"]}
    assert read_captions(parse_location(tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"My captions\nfile,caption\na.jpg,red\n", "expected the columns"),
        (b"file,caption\na.jpg,red, and blue\n", "line 2 has more cells"),
        (b'file,caption\na.jpg,"red\nb.jpg,blue\n', "unexpected end"),
        ("file,caption\na.jpg,café\n".encode("cp1252"), "not UTF-8"),
        ("file,caption\na.jpg,red\n".encode("utf-16"), "not UTF-8"),
        (b"", "contains no captions"),
    ],
)
def test_an_invalid_csv_raises_a_specific_error(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_captions(parse_location(tmp_path / "a.csv"))


def test_an_extra_column_in_a_flickr_file_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("a.jpg#0\tA red car\t\na.jpg#1\tA car\tchecked\n")
    with pytest.raises(UsageError, match="line 2 has another column"):
        read_captions(parse_location(tmp_path / "a.txt"))


def test_captions_match_photos_and_annotated_pairs_are_reindexed(tmp_path):
    for name in ("x/a.jpg", "x/b.jpg", "y/b.jpg", "x/a.txt", "y/b.jpg.txt"):
        parse_location(tmp_path / "in" / name).write(b"a pink hat\n")
    entries = sources.list_files(parse_location(tmp_path / "in"))

    def match_captions(table, pairs=None):
        for name, content in (("c.json", table), ("p.json", pairs)):
            (tmp_path / name).write_text(json.dumps(content))
        file = str(tmp_path / "c.json") if table else "beside"
        packed, unused = match_training_captions(entries, file, pairs and str(tmp_path / "p.json"))
        return {
            e.name: unpack_captions(p) for e, p in zip(entries, packed, strict=True) if p
        }, unused

    table = {
        "A.JPG": ["A man's red t-shirt ."],
        "C:\\in\\y\\b.jpg": ["blue sky"],
        "z.jpg": ["orphan"],
    }
    matched, unused = match_captions(table, {"A.JPG": [[[4, 3]]]})
    assert matched == {
        "x/a.jpg": [("a man s red t shirt", [[5, 3]], "file")],
        "y/b.jpg": [("blue sky", [[1, 0]], "rule")],
    }
    assert unused == [("z.jpg", "orphan", NO_PHOTO)]
    assert list(match_captions(None)[0]) == ["x/a.jpg", "y/b.jpg"]
    with pytest.raises(UsageError, match="matches both"):
        match_captions({"b.jpg": ["red"]})


def match_rows(root, files, source_paths, rows):
    """Each row's caption is its own path. Returns the captions by the content of each photo."""
    for name, content in (
        files.items() if isinstance(files, dict) else zip(files, files, strict=True)
    ):
        parse_location(root / name).write(content.encode() if isinstance(content, str) else content)
    entries = sources.expand_containers(
        [
            e
            for path in source_paths.split()
            for e in sources.list_files(parse_location(root / path))
        ]
    )
    (root / "rows.json").write_text(json.dumps({row: f"red {row}" for row in rows or ()}))
    captions = str(root / "rows.json") if rows else "beside"
    photos = [entry for entry in attach_first_captions(entries, captions) if entry.caption]
    packed, _ = match_training_captions(entries, captions, None)
    training = [[caption.text for caption in unpack_captions(item)] for item in packed if item]
    assert training == [[normalize_caption(photo.caption)] for photo in photos]
    contents = (data.decode() for data in sources.read_entries(photos))
    return {data: p.caption.removeprefix("red ") for data, p in zip(contents, photos, strict=True)}


A, B = "a/000.jpg", "b/000.jpg"


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("files", "source_paths", "rows", "expected"),
    [
        ([A, B], ".", [A, B], {A: A, B: B}),
        ([A, B], "a", [A, B], {A: A}),
        ([A, B], B, [A, B], {B: B}),
        ([A, B], f"{B} {A}", [A, B], {A: A, B: B}),
        ([B], ".", [A, B], {B: B}),
        ([B], "b", ["a/000", ".\\b\\000"], {B: ".\\b\\000"}),
        ([B], "b", ["000.jpg", B], {B: B}),
        ([A], "a", ["A/000.jpg", A], {A: A}),
        ([A, "a/001.jpg"], "a", [B, "a/001.jpg"], {"a/001.jpg": "a/001.jpg"}),
        (["000.jpg", A], ".", [A, B], {A: A}),
        (["000.jpg", A], ".", ["000.jpg", A], {"000.jpg": "000.jpg", A: A}),
        ([f"y/{A}"], "y", [f"x/{A}", f"y/{A}"], {f"y/{A}": f"y/{A}"}),
        ([f"y/{A}", "y/1.jpg"], "y", [f"x/{A}", "1.jpg"], {"y/1.jpg": "1.jpg"}),
        ([A], "a", [f"/moved/{A}", f"/moved/{B}"], {A: f"/moved/{A}"}),
        ({"b.tar": create_tar({"000.jpg": B.encode()})}, "b.tar", [A, B], {B: B}),
        (
            {"b.tar": create_tar({"000.jpg": B.encode()})},
            ".",
            [A, "b.tar/000.jpg"],
            {B: "b.tar/000.jpg"},
        ),
    ],
)
def test_a_photo_gets_only_the_row_that_names_it(
    tmp_path, files, source_paths, rows, expected, step
):
    assert match_rows(tmp_path, files, source_paths, rows[::step]) == expected


@pytest.mark.parametrize(
    ("files", "source_paths", "rows", "message"),
    [
        ([A], "a", [B], "b/000.jpg names another directory"),
        (["c/000.jpg"], "c", [A, B], "names another directory"),
        ([f"x/{A}", f"y/{A}"], "y", [f"x/{A}"], "names another directory"),
        ([f"z/{A}"], "z", [f"x/{A}", f"y/{A}"], "several directories"),
        ([A, B], f"{A} {B}", ["000.jpg"], "matches both"),
    ],
)
def test_an_ambiguous_or_foreign_row_is_an_error(tmp_path, files, source_paths, rows, message):
    with pytest.raises(UsageError, match=message):
        match_rows(tmp_path, files, source_paths, rows)


def test_a_row_may_name_the_target_of_a_symlink(tmp_path):
    (tmp_path / "link").symlink_to("b")
    assert match_rows(tmp_path, [A, B], "link", [A, B]) == {B: B}


def test_a_sidecar_applies_only_to_the_photo_beside_it(tmp_path):
    tar = create_tar({"000.jpg": b"member", "000.txt": b"red tar", "1.jpg": b"no sidecar"})
    files = {A: A, "000.txt": "red top", B: B, "b/000.txt": "red b", "b/b/000.txt": "red deep"}
    files |= {"b/1.jpg": "b/1.jpg", "b/1.txt": "red 1", "b.tgz": gzip.compress(tar)}
    assert match_rows(tmp_path, files, ".", None) == {"member": "tar", B: "b", "b/1.jpg": "1"}
