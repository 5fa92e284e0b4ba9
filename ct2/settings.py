"""The base of all typed settings, and the roles that mark their fields."""

from enum import Enum, auto

from pydantic import BaseModel, ConfigDict, ValidationError


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Role(Enum):
    """Marks a field through `Annotated`."""

    OPERATIONAL = auto()  # affects where or how fast, not the output; excluded from fingerprints
    PATH = auto()  # a path or a URI
    CAPTIONS = auto()  # a path, a URI, or `beside`
    MODEL = auto()  # a path, a URI, or a shipped model's name


def describe_validation_error(error: ValidationError, depth: int = 2) -> str:
    """Describes the first error. `depth` is the number of parts in a key."""
    first = error.errors()[0]
    return (
        f"{'.'.join(map(str, first['loc'][:depth]))}: {first['msg']}, not {first['input']!r:.200}"
    )
