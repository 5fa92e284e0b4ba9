"""Demo data set: scikit-image's sample photos, used when no data source is configured."""

from importlib.resources import files

from ct2.storage import Location

_PHOTOS = {
    "train": ("motorcycle_left.png", "motorcycle_right.png", "rocket.jpg", "hubble_deep_field.jpg"),
    "val": ("astronaut.png", "chelsea.png", "coffee.png"),
}


def write_demo(directory: Location) -> None:
    """Writes the subdirectories `train` and `val`."""
    for split, names in _PHOTOS.items():
        for name in names:
            path = directory / split / name
            if not path.get_info():
                path.write((files("skimage") / "data" / name).read_bytes())
