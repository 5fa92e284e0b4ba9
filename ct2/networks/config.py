"""A network's configuration, and the presets. Imports no torch."""

from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from ct2.color.prior import ColorPrior
from ct2.settings import Settings

TextEncoderName = Literal["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"]
TEXT_ENCODERS = {  # width and layer count
    "google-bert/bert-base-uncased": (768, 12),
    "sentence-transformers/all-MiniLM-L6-v2": (384, 6),
}


class Architecture(Settings):
    encoder: str  # a timm ViT
    encoder_depth: PositiveInt | None = None  # keeps only the first blocks
    lora_rank: PositiveInt | None = None  # of the adapters in the encoder's blocks
    size: PositiveInt  # the side of the working resolution
    taps: tuple[float, ...]  # relative encoder depths whose features are concatenated
    input_mean: tuple[float, float, float]
    input_std: tuple[float, float, float]
    norm_eps: PositiveFloat
    width: PositiveInt | None  # of the decoder; None is the encoder's
    depth: PositiveInt = 2
    # "full" is the authors' upsampler, color query and regression head; "slim" is ct2's.
    # "lcoder" has no color tokens, and regresses ab.
    head: Literal["full", "slim", "lcoder"]
    # If true, color tokens do not attend to patches, so they are computed once per batch.
    shared_colors: bool
    luminance_selection: bool = True
    color_attention: bool = True
    color_query: bool = True

    text_encoder: TextEncoderName | None = None  # set in a model that reads captions
    text_depth: PositiveInt | None = None  # keeps only its first layers
    caption_depth: PositiveInt = 2  # decoupling blocks
    decoupling: bool = True
    evolution: bool = True
    bidirection: bool = True
    upsampler: bool = True


class Decoding(Settings):
    """The parameters that turn a pixel's logits into ab."""

    temperature: PositiveFloat = 0.38
    saturation: float = Field(1.0, ge=0)
    emphasis: float = Field(0.0, ge=0)
    guidance: float = Field(0.0, ge=0)


class GroupDetector(Settings):
    """A linear classifier on the mean of the encoder's features, for photos of many small people."""

    weights: tuple[float, ...]
    bias: float

    def classify_features(self, mean_features: np.ndarray) -> np.ndarray:
        """Maps [B, D] to booleans [B]."""
        return mean_features @ np.array(self.weights) + self.bias > 0


class NetworkConfig(Settings):
    architecture: Architecture
    decoding: Decoding
    prior: ColorPrior
    group_detector: GroupDetector | None = None

    def get_allowed_tokens(self) -> np.ndarray:
        """Returns the prior's masks [bands, tokens], or all true without luminance selection."""
        return self.prior.get_mask_table() | (not self.architecture.luminance_selection)


_PAPER = Architecture(
    encoder="vit_large_patch16_384.augreg_in21k_ft_in1k",
    size=256,
    taps=(1.0,),
    input_mean=(0.5, 0.5, 0.5),
    input_std=(1.0, 1.0, 1.0),
    norm_eps=1e-5,
    width=None,
    head="full",
    shared_colors=False,
)
_FAST = Architecture(
    encoder="vit_small_patch14_dinov2.lvd142m",
    size=224,
    taps=(0.5, 0.75, 1.0),
    input_mean=(0.485, 0.456, 0.406),
    input_std=(0.229, 0.224, 0.225),
    norm_eps=1e-6,
    width=192,
    head="slim",
    shared_colors=True,
)
_FAST_DECODING = Decoding(temperature=0.8, saturation=1.13, emphasis=0.3)


def _create_lcoder_preset(blocks: int, width: int) -> tuple[Architecture, Decoding]:
    architecture = Architecture(
        encoder="vit_base_patch16_224.augreg_in21k_ft_in1k",
        size=224,
        taps=(1.0,),
        input_mean=(0.5, 0.5, 0.5),
        input_std=(0.5, 0.5, 0.5),
        norm_eps=1e-6,
        width=width,
        head="lcoder",
        shared_colors=False,
        text_encoder="google-bert/bert-base-uncased",
        caption_depth=blocks,
    )
    return architecture, Decoding()


Preset = Literal["fast", "paper", "lcoder-light", "lcoder-small", "lcoder-base", "lcoder-large"]
PRESETS = {
    "fast": (_FAST, _FAST_DECODING),
    "paper": (_PAPER, Decoding(temperature=0.38)),
    "lcoder-light": (
        _FAST.model_copy(update={"text_encoder": "sentence-transformers/all-MiniLM-L6-v2"}),
        _FAST_DECODING,
    ),
    "lcoder-small": _create_lcoder_preset(4, 768),
    "lcoder-base": _create_lcoder_preset(8, 768),
    "lcoder-large": _create_lcoder_preset(12, 1024),
}
