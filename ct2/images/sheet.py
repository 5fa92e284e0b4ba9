"""Contact sheets and thumbnails."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

_GAP = 4


def render_contact_sheet(groups: Sequence[Sequence[np.ndarray]], side: int = 224) -> bytes:
    """Returns a JPEG grid. The images of a group, such as before and after, are adjacent."""
    cell_size, group_size = side + _GAP, len(groups[0])
    groups_per_row = min(len(groups), max(1, 6 // group_size))
    row_count = -(-len(groups) // groups_per_row)
    size = groups_per_row * group_size * cell_size + _GAP, row_count * cell_size + _GAP
    sheet = Image.new("RGB", size, "white")
    for index, group in enumerate(groups):
        for offset, pixels in enumerate(group):
            tile = ImageOps.pad(create_thumbnail(pixels, side), (side, side), color="white")
            row, column = index // groups_per_row, index % groups_per_row * group_size + offset
            sheet.paste(tile, (_GAP + column * cell_size, _GAP + row * cell_size))
    return encode_jpeg(sheet)


def create_thumbnail(pixels: np.ndarray, side: int) -> Image.Image:
    image = Image.fromarray(pixels)
    size = [max(1, round(side * length / max(image.size))) for length in image.size]
    return image.resize(size, reducing_gap=2).convert("RGB")


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
