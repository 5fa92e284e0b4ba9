"""Colorizes photographs with CT², the Colorization Transformer via Color Tokens."""

from typing import TYPE_CHECKING, Any

from ct2.errors import CT2Error

if TYPE_CHECKING:
    from ct2.api import Colorizer

__all__ = ["CT2Error", "Colorizer"]


def __getattr__(name: str) -> Any:
    if name == "Colorizer":  # imported lazily, so that `ct2 --help` does not import torch
        from ct2.api import Colorizer

        return Colorizer
    raise AttributeError(f"module 'ct2' has no attribute {name!r}")
