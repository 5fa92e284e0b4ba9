"""CT², as in Figure 2. With a text encoder, it is also the light L-CoDer."""

from functools import partial

import torch
from torch import Tensor, nn

from ct2.color.tokens import AB_LIMIT, TOKEN_AB, TOKEN_COUNT
from ct2.networks.color_query import PROBE_COUNT, Classifier, ColorQuery, ScaleAndBias
from ct2.networks.color_transformer import ColorEncoder, ColorTransformer
from ct2.networks.config import NetworkConfig
from ct2.networks.layout import gather_pixels, to_sequence
from ct2.networks.luminance_selection import LuminanceSelection, compute_pixel_bands
from ct2.networks.network import Network, PixelEmbeddings
from ct2.networks.text_encoder import TokenBatch
from ct2.networks.upsampler import FullUpsampler, RegressionHead, SlimUpsampler

_SLIM_QUERY_WIDTH = 64


class CT2(Network):
    token_ab: Tensor

    def __init__(self, config: NetworkConfig, dropout: float = 0.0, drop_path: float = 0.0) -> None:
        super().__init__(config, dropout, drop_path)
        architecture, width = config.architecture, self.width
        self.selection = LuminanceSelection(torch.from_numpy(config.get_allowed_tokens()))
        self.color_encoder = ColorEncoder(width)
        self.transformer = ColorTransformer(
            self.encoder.width, width, architecture.depth, dropout, architecture.shared_colors
        )
        is_full = architecture.head == "full"
        self.upsampler = FullUpsampler(width) if is_full else SlimUpsampler(width)
        self.pixels_per_patch = self.upsampler.scale
        self.regression = RegressionHead(width) if is_full else None
        self.query: nn.Module
        if not architecture.color_query:
            self.query = Classifier(self.upsampler.width)
        elif is_full:
            self.query = ColorQuery(width, width, width, nn.LayerNorm(TOKEN_COUNT))
        else:
            calibration = ScaleAndBias(torch.tensor(config.prior.probabilities))
            self.query = ColorQuery(self.upsampler.width, width, _SLIM_QUERY_WIDTH, calibration)
        self.register_buffer("token_ab", torch.from_numpy(TOKEN_AB), persistent=False)

    def embed_pixels(
        self, features: Tensor, lightness: Tensor, tokens: TokenBatch | None, indices: Tensor | None
    ) -> PixelEmbeddings:
        """Equations 1 to 4, and the upsampler."""
        patch_size, mask = self.encoder.patch_size, None
        row_count = lightness.shape[2] // patch_size
        patches, attention = self.embed_patches(features, row_count, tokens)
        if self.config.architecture.color_attention:
            mask = self.selection.compute_patch_mask(lightness, patch_size)
        grid, colors = self.transformer(patches, row_count, self.color_encoder(), mask)
        bands = compute_pixel_bands(lightness, self.get_output_size(lightness), indices)
        upsampler, query = self.upsampler, self.query
        should_fold = self.width > PROBE_COUNT and indices is None and not self.training
        if should_fold and isinstance(upsampler, FullUpsampler) and isinstance(query, ColorQuery):
            products = upsampler.project_pixels(grid, partial(query.compute_probes, colors=colors))
            return PixelEmbeddings(products, bands, grid, None, attention)
        return PixelEmbeddings(upsampler(grid, lightness, indices), bands, grid, colors, attention)

    def compute_logits(self, embeddings: PixelEmbeddings) -> Tensor:
        """Equation 5."""
        scores = self.query(embeddings.pixels, embeddings.colors)
        return self.selection.mask_logits(scores, embeddings.bands)

    def decode_ab(self, logits: Tensor) -> Tensor:
        """Equation 6, with the annealed mean."""
        return self._scale_chroma(self._average_tokens(logits / self.config.decoding.temperature))

    def _project_patches(self, features: Tensor, row_count: int) -> Tensor:
        return self.transformer.project_patches(features, row_count)

    def _regress_ab(self, logits: Tensor, grid: Tensor, pixel_indices: Tensor) -> Tensor:
        if self.regression is None:
            return self._average_tokens(logits)
        return AB_LIMIT * gather_pixels(to_sequence(self.regression(grid)), pixel_indices).float()

    def _average_tokens(self, logits: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            return logits.softmax(dim=2) @ self.token_ab
