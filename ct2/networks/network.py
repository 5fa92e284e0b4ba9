"""The interface that CT² and L-CoDer share.

A prediction is `encode_image -> embed_pixels -> compute_logits -> decode_ab`. The last two steps
treat each pixel separately, so a runtime may apply them to chunks of pixels.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from ct2.networks.config import NetworkConfig
from ct2.networks.decoupling import CaptionAttention, DecouplingTransformer
from ct2.networks.encoder import ImageEncoder
from ct2.networks.layout import gather_pixels, to_grid
from ct2.networks.text_encoder import TokenBatch

_REFERENCE_CHROMA = 20


class PixelEmbeddings(NamedTuple):
    pixels: Tensor  # [B, P, D]
    bands: Tensor  # [B, P], each pixel's luminance band
    grid: Tensor  # [B, C, rows, columns], the patches before upsampling
    colors: Tensor | None  # [B or 1, 313, C]; None if `pixels` already includes them
    caption_attention: CaptionAttention | None


class TrainingOutput(NamedTuple):
    ab: Tensor  # [B, P, 2], for the smooth L1 loss
    logits: Tensor  # [B, P, K]
    bands: Tensor  # [B, P]
    caption_attention: CaptionAttention | None
    dense_ab: Tensor | None  # [B, 2, h, w], decoded as in inference


class Network(nn.Module, ABC):
    pixels_per_patch: int  # output pixels along a patch's side

    def __init__(self, config: NetworkConfig, dropout: float, drop_path: float) -> None:
        super().__init__()
        self.config, architecture = config, config.architecture
        self.encoder = ImageEncoder(architecture, drop_path)
        self.width: int = architecture.width or self.encoder.vit.embed_dim
        self.language = None
        if architecture.text_encoder:
            self.language = DecouplingTransformer(
                architecture, architecture.text_encoder, self.encoder.width, self.width, dropout
            )

    def encode_image(self, lightness: Tensor) -> Tensor:
        """Maps L* [B, 1, H, W] to patch features [B, N, D]."""
        return self.encoder(lightness)

    @abstractmethod
    def embed_pixels(
        self, features: Tensor, lightness: Tensor, tokens: TokenBatch | None, indices: Tensor | None
    ) -> PixelEmbeddings:
        """Runs the decoder for the output pixels `indices` [B, P], or for all if it is None."""

    @abstractmethod
    def compute_logits(self, embeddings: PixelEmbeddings) -> Tensor:
        """Returns logits [B, P, K]."""

    @abstractmethod
    def decode_ab(self, logits: Tensor) -> Tensor:
        """Maps logits [B, P, K] to ab [B, P, 2]."""

    @abstractmethod
    def _project_patches(self, features: Tensor, row_count: int) -> Tensor:
        """Maps the encoder's features to the decoder's width."""

    @abstractmethod
    def _regress_ab(self, logits: Tensor, grid: Tensor, pixel_indices: Tensor) -> Tensor:
        """Returns the ab [B, P, 2] that the smooth L1 loss applies to."""

    def forward(
        self,
        lightness: Tensor,
        pixel_indices: Tensor,
        tokens: TokenBatch | None = None,
        features: Tensor | None = None,
        dense: bool = False,
    ) -> TrainingOutput:
        """The training pass. `features` skips the encoder, and `dense` also decodes every pixel."""
        features = self.encode_image(lightness) if features is None else features
        embedded = self.embed_pixels(features, lightness, tokens, None if dense else pixel_indices)
        logits, bands, dense_ab = self.compute_logits(embedded), embedded.bands, None
        if dense:
            dense_ab = to_grid(self.decode_ab(logits), self.get_output_size(lightness)[0])
            logits, bands = gather_pixels(logits, pixel_indices), bands.gather(1, pixel_indices)
        ab = self._regress_ab(logits, embedded.grid, pixel_indices)
        return TrainingOutput(ab, logits, bands, embedded.caption_attention, dense_ab)

    def embed_patches(
        self, features: Tensor, row_count: int, tokens: TokenBatch | None, with_maps: bool = False
    ) -> tuple[Tensor, CaptionAttention | None]:
        """Returns the patches [B, N, width], conditioned on the captions."""
        patches = self._project_patches(features, row_count)
        if self.language is None:
            return patches, None
        return self.language(patches, features, tokens, with_maps)

    def get_output_size(self, lightness: Tensor) -> tuple[int, int]:
        rows, columns = (side // self.encoder.patch_size for side in lightness.shape[-2:])
        return rows * self.pixels_per_patch, columns * self.pixels_per_patch

    def _scale_chroma(self, ab: Tensor) -> Tensor:
        """Scales ab by `saturation`, because averaging over tokens desaturates it.

        High chroma gains more than low, which avoids a color cast.
        """
        decoding = self.config.decoding
        chroma = ab.norm(dim=-1, keepdim=True).clamp(1e-6, 2 * _REFERENCE_CHROMA)
        return ab * decoding.saturation * (chroma / _REFERENCE_CHROMA) ** decoding.emphasis
