"""Reads caption files: COCO's, the L-CoDer authors', Flickr8k's, CSV, TSV and JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from ct2.errors import UsageError
from ct2.storage import Location

BESIDE = "beside"  # instead of a path: read each photo's captions from its .txt sidecar
_MAX_BYTES = 2 << 30
_NAME_COLUMNS = ("file", "file_name", "filename", "name", "path", "image", "photo")
_CAPTION_COLUMNS = ("caption", "captions", "text", "description")
_FLICKR_LINE = re.compile(r"(.+?)#\d+\s+(.*)")


def read_captions(location: Location) -> dict[str, list[str]]:
    """Returns the unnormalized captions of each file name."""
    text, captions_by_name = _read_text(location), dict[str, list[str]]()
    suffix = location.name.rpartition(".")[2].lower()
    try:
        for name, captions in _parse_rows(text, suffix):
            captions = captions if isinstance(captions, list) else [captions or ""]
            if not all(isinstance(value, str) for value in (name, *captions)):
                raise ValueError(f"the name and the captions of {name!r} must be strings")
            captions_by_name.setdefault(name.strip(), []).extend(c for c in captions if c.strip())
    except KeyError as error:
        raise UsageError(f"{location} is not a caption file: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError, csv.Error) as error:
        raise UsageError(f"{location} is not a caption file: {error}") from None
    if not any(captions_by_name.values()):
        raise UsageError(f"{location} contains no captions")
    return {name: captions for name, captions in captions_by_name.items() if captions}


def read_pairs(location: Location) -> dict[str, list[list[tuple[int, int]]]]:
    """Reads L-CoDer's `obj2col.json`: 1-based (noun, color) word indices for each caption."""
    try:
        return {
            name: [[(int(noun), int(color)) for noun, color in pairs] for pairs in captions]
            for name, captions in json.loads(_read_text(location)).items()
        }
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{location} is not an object-color pair file: {error}") from None


def decode_text(data: bytes, origin: object) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{origin} is not UTF-8 text; save it as UTF-8") from None


def _read_text(location: Location) -> str:
    info = location.get_info()
    if not info:
        raise UsageError(f"{location} is not a file")
    if info.size > _MAX_BYTES:
        raise UsageError(f"{location} is too large: {info.size:,} bytes, and the limit is 2 GB")
    return decode_text(location.read(), location)


def _parse_rows(text: str, suffix: str) -> Iterator[tuple[Any, Any]]:
    lines = ((n, line) for n, line in enumerate(io.StringIO(text, None), 1) if line.strip())
    if suffix == "json":
        yield from _parse_json_rows(json.loads(text))
    elif suffix in ("jsonl", "ndjson"):
        for line_number, line in lines:
            try:
                yield _extract_fields(json.loads(line))
            except ValueError as error:
                raise ValueError(f"line {line_number}: {error}") from None
    elif suffix != "csv" and _FLICKR_LINE.match(text):
        for line_number, line in lines:
            if not (match := _FLICKR_LINE.match(line)):
                raise ValueError(f"line {line_number} does not match NAME#INDEX<tab>CAPTION")
            if "\t" in match[2].strip():
                raise ValueError(f"line {line_number} has another column after the caption")
            yield match[1], match[2]
    else:
        # Excel writes semicolons in many European locales.
        delimiter = max(",;\t", key=next(lines, (0, ""))[1].count)
        stream = io.StringIO(text, "")
        reader = csv.DictReader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            name, caption = _extract_fields({key: value for key, value in row.items() if key})
            if any(row.get(None, ())):
                problem = "has more cells than the header; quote captions that contain a comma"
                raise ValueError(f"line {reader.line_num} {problem}")
            yield name, caption


def _parse_json_rows(content: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(content, list):
        yield from map(_extract_fields, content)
    elif "annotations" in content:
        names = {image["id"]: image["file_name"] for image in content["images"]}
        for record in content["annotations"]:
            yield names.get(record["image_id"], f"image {record['image_id']}"), record["caption"]
    else:
        yield from content.items()


def _extract_fields(row: dict[str, Any]) -> tuple[Any, Any]:
    cells = {key.strip().lower().replace(" ", "_"): value for key, value in row.items()}
    name_key = next((key for key in _NAME_COLUMNS if key in cells), None)
    text_key = next((key for key in _CAPTION_COLUMNS if key in cells), None)
    if not name_key or not text_key:
        raise ValueError(f"expected the columns `file` and `caption`, got {list(row)}")
    return cells[name_key], cells[text_key]
