"""The public `Colorizer`, which adds the MLflow registry to the one in `ct2.inference`."""

from ct2.inference import colorizer
from ct2.tracking import download_registered_model


class Colorizer(colorizer.Colorizer):
    """A loaded model: `Colorizer.load()("old.jpg").save("new.jpg")`. Threads may share one."""

    resolve_uri = staticmethod(download_registered_model)
