"""Raw files. A plain linear DNG, as scanners write, is decoded; camera data is refused."""

import re

import numpy as np
import tifffile

from ct2.errors import PhotoError
from ct2.images.samples import convert_gamma, scale_samples

LINEAR_RAW = tifffile.PHOTOMETRIC.LINEAR_RAW
# Olympus, Panasonic and Fujifilm; then Canon's CR2 and CR3, and Phase One.
_SIGNATURE = re.compile(
    rb"IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|II\*\0.{4}CR\x02|.{4}ftypcrx |II\*\0.{4}IIII.waR", re.DOTALL
)
# Kodak, Sony, Epson, Samsung (two), Nikon, Kodak and Pentax.
_VENDOR_COMPRESSIONS = {262, 32767, 32769, 32770, 32772, 34713, 65000, 65535}
_SENSOR_TAGS = (33421, 33422, 34310)  # the color filter pattern, and Leaf's sensor data
_OPCODE_TAGS = (51008, 51009, 51022)
_LINEARIZATION_TABLE, _BLACK_LEVEL, _WHITE_LEVEL = 50712, 50714, 50717
_AS_SHOT_NEUTRAL, _ACTIVE_AREA = 50728, 50829
_MESSAGE = "a camera raw file is not supported: develop it, and export it as TIFF"


def check_signature(header: bytes) -> None:
    if _SIGNATURE.match(header):
        raise PhotoError(_MESSAGE)


def check_directories(directories: list[tifffile.TiffPage]) -> None:
    """Raises PhotoError for a TIFF that needs a raw developer, whose other images are previews."""
    for directory in directories:
        if (
            directory.photometric == tifffile.PHOTOMETRIC.CFA
            or directory.compression in _VENDOR_COMPRESSIONS
            or (directory.samplesperpixel == 1 and any(t in directory.tags for t in _SENSOR_TAGS))
        ):
            raise PhotoError(_MESSAGE)
    if any(directory.is_dng for directory in directories):
        has_corrections = any(
            np.ptp(_read_numbers(directory, _AS_SHOT_NEUTRAL, 1)) > 0.01
            or any(any(directory.tags.valueof(tag, b"")[:4]) for tag in _OPCODE_TAGS)
            for directory in directories
        )
        is_linear = any(directory.photometric == LINEAR_RAW for directory in directories)
        if is_linear and has_corrections:
            raise PhotoError(_MESSAGE)


def develop_linear_raw(samples: np.ndarray, directory: tifffile.TiffPage) -> np.ndarray:
    """Converts linear gray or RGB `samples` to uint16 sRGB."""
    if _ACTIVE_AREA in directory.tags:
        top, left, bottom, right = directory.tags[_ACTIVE_AREA].value
        samples = samples[top:bottom, left:right]
    default_white = 1 if samples.dtype.kind == "f" else 2**directory.bitspersample - 1
    if _LINEARIZATION_TABLE in directory.tags:
        table = np.array(directory.tags[_LINEARIZATION_TABLE].value, np.uint16)
        samples, default_white = table[samples.clip(max=len(table) - 1)], table.max()
    white_level = _read_numbers(directory, _WHITE_LEVEL, default_white).mean()
    black_level = _read_numbers(directory, _BLACK_LEVEL, 0).mean()
    wide = samples.astype(np.promote_types(samples.dtype, np.uint16), copy=False)
    return convert_gamma(scale_samples(wide, white_level, black_level), 1)


def _read_numbers(directory: tifffile.TiffPage, code: int, default: float) -> np.ndarray:
    tag = directory.tags.get(code)
    values = np.array(default if tag is None else tag.value, float, ndmin=1)
    is_rational = tag is not None and tag.dtype == tifffile.DATATYPE.RATIONAL
    return values[::2] / values[1::2] if is_rational else values
