"""The options that `ct2 colorize` and the `infer` stage add to `ColorizeOptions`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ct2.errors import UsageError
from ct2.images.formats import parse_format_suffix
from ct2.inference.options import ColorizeOptions
from ct2.settings import Role


class BatchOptions(ColorizeOptions):
    model: Annotated[str | None, Role.MODEL] = Field(
        None, description="a shipped model, a model directory, or a URI like models:/ct2@champion"
    )
    captions: Annotated[str | None, Role.CAPTIONS] = Field(
        None, description="a caption file, or `beside` for a .txt file next to each photo"
    )
    format: str | None = Field(None, description="such as png; by default each photo's own format")
    recolor: bool = Field(False, description="also colorize the photos that have real colors")
    upgrade: bool = Field(
        False, description="also replace the results of earlier releases of a shipped model"
    )
    overwrite: Annotated[bool, Role.OPERATIONAL] = Field(
        False, description="also replace foreign files, other sources' results and corrections"
    )

    @property
    def suffix(self) -> str | None:
        return parse_format_suffix(self.format) if self.format else None

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.caption and self.captions:
            raise UsageError("set either `caption` or `captions`, not both")
        if self.format:
            parse_format_suffix(self.format)
        return self
