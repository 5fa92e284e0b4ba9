"""What the driver does for an ImageNet: 1.3 million names and 1,300 shards, with no pixels."""

import os
from collections.abc import Iterator

import numpy as np

from benchmarks.case import Row, Setup

_DIRECTORY_COUNT, _FILE_COUNT = 1300, 1000


def benchmark_imagenet(setup: Setup) -> Iterator[Row]:
    import pandas as pd

    from ct2.data import manifest, sources
    from ct2.data.selection import SelectionRules, select_photos
    from ct2.storage import parse_location

    for number in range(_DIRECTORY_COUNT):
        directory = setup.temp_directory / "photos" / f"n{number:08d}"
        directory.mkdir(parents=True)
        (first := directory / "0.JPEG").touch()
        for index in range(1, _FILE_COUNT):
            os.link(first, f"{directory}/n{number:08d}_{index}.JPEG")
    entries, total = [], _DIRECTORY_COUNT * _FILE_COUNT

    def list_entries() -> None:
        entries.extend(
            sources.expand_containers(
                sources.list_files(parse_location(setup.temp_directory / "photos"))
            )
        )

    yield Row("listing 1.3 million files", 1, list_entries, 1)
    yield Row("their fingerprint", 1, lambda: sources.fingerprint_entries(entries), 1)
    hashes = np.random.default_rng(0).bytes(32 * total).hex()
    columns = {
        "name": [entry.name for entry in entries],
        "content": [hashes[start : start + 32] for start in range(0, len(hashes), 64)],
        "perceptual_hash": [hashes[start : start + 64] for start in range(0, len(hashes), 64)],
    }
    rows = pd.DataFrame(
        manifest.COLUMN_DEFAULTS | columns | {"source": "train", "colorfulness": 30.0}
    )
    del columns, hashes

    def plan_shards() -> None:
        selected, location = (
            select_photos(rows, SelectionRules(0.001, 10)),
            parse_location(setup.temp_directory / "rows"),
        )
        shards = manifest.assign_shards(manifest.get_kept_rows(selected, "train"), _FILE_COUNT)
        manifest.write_manifest(location, selected)
        assert len(shards) > 1290 and manifest.compute_digest(manifest.read_manifest(location))

    yield Row("selecting, assigning, and writing and reading the manifest", 1, plan_shards, 1)
