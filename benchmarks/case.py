"""What a benchmark is given, and what it yields."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from ct2.hardware import get_default_device


class Row(NamedTuple):
    label: str
    item_count: int  # per run
    run: Callable[[], object]
    repeats: int = 4  # the first of several only warms up


@dataclass(frozen=True)
class Setup:
    photos: list[Path]
    temp_directory: Path
    count: int
    authors: Path | None
    ddcolor: Path | None

    def write_resized_photos(
        self, count: int, width: int, height: int, mode: str = "RGB"
    ) -> list[Path]:
        """Writes JPEGs to a new directory. Grain makes an enlarged one as costly as a real scan."""
        directory = self.temp_directory / f"{mode}-{count}-{width}"
        directory.mkdir()
        grain = Image.effect_noise((width, height), 40).convert(mode)
        for index, path in zip(range(count), cycle(self.photos)):
            photo = ImageOps.fit(Image.open(path).convert(mode), (width, height))
            Image.blend(photo, grain, 0.08).save(directory / f"{index}.jpg", quality=90)
        return sorted(directory.iterdir())


def get_batch_sizes() -> tuple[int, ...]:
    """Returns the authors' batch size per GPU, and on a GPU also one that saturates it."""
    return (2, 16) if get_default_device().type == "cuda" else (2,)


def build_step_row(label: str, photos: int, step: Callable[[], Any], repeats: int = 4) -> Row:
    """On a GPU, ten steps are queued before the host waits, as between two logged losses."""
    count = 10 if get_default_device().type == "cuda" else 1
    return Row(label, count * photos, lambda: [step() for _ in range(count)][-1].tolist(), repeats)


Case = Callable[[Setup], Iterator[Row]]


def run_cli(*arguments: object) -> None:
    """Runs the command line in this process, quietly."""
    from ct2.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        if main(list(map(str, arguments))):
            raise RuntimeError(output.getvalue())
