"""The colorizing options. Python keywords, CLI flags and `infer.` keys all come from these fields."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ValidationError

from ct2.captions.words import normalize_caption
from ct2.errors import UsageError
from ct2.settings import Settings, describe_validation_error

# Increment it when the same model and options give other pixels, or when a default changes.
ALGORITHM_VERSION = 1
WorkingSize = Annotated[int, Field(ge=16, le=1024)]
Saturation = Annotated[float, Field(ge=0, le=4)]


class ColorizeOptions(Settings):
    caption: Annotated[str, AfterValidator(normalize_caption)] | None = Field(
        None, description='a description of the colors, such as "a red car by a blue house"'
    )
    saturation: Saturation = Field(1.0, description="multiplier for the chroma, from 0 to 4")
    size: WorkingSize | None = Field(
        None, description="working resolution, from 16 to 1024; by default the model's"
    )
    whole_image: bool = Field(False, description="do not split an album page into its prints")
    compare: bool = Field(False, description="put the gray photo beside the result")

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UsageError(describe_validation_error(error, depth=1)) from None
