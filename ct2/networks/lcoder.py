"""L-CoDer as its authors describe it: the decoupling transformer, and an upsampler to ab."""

from itertools import pairwise

from torch import Tensor, nn

from ct2.color.tokens import AB_LIMIT
from ct2.networks.config import NetworkConfig
from ct2.networks.layout import gather_pixels, to_grid, to_sequence
from ct2.networks.luminance_selection import compute_pixel_bands
from ct2.networks.network import Network, PixelEmbeddings
from ct2.networks.text_encoder import TokenBatch


class LCoDer(Network):
    """It has no color tokens, so its two logits are a and b before the tanh."""

    pixels_per_patch = 16

    def __init__(self, config: NetworkConfig, dropout: float = 0.0, drop_path: float = 0.0) -> None:
        super().__init__(config, dropout, drop_path)
        self.project = nn.Linear(self.encoder.width, self.width)
        self.norm = nn.LayerNorm(self.width)
        build_head = _build_upsampler if config.architecture.upsampler else _build_linear_head
        self.head = build_head(self.width)

    def embed_pixels(
        self, features: Tensor, lightness: Tensor, tokens: TokenBatch | None, indices: Tensor | None
    ) -> PixelEmbeddings:
        row_count = lightness.shape[2] // self.encoder.patch_size
        patches, attention = self.embed_patches(features, row_count, tokens)
        grid = to_grid(self.norm(patches), row_count)
        pixels = gather_pixels(to_sequence(self.head(grid)), indices)
        bands = compute_pixel_bands(lightness, self.get_output_size(lightness), indices)
        return PixelEmbeddings(pixels, bands, grid, None, attention)

    def compute_logits(self, embeddings: PixelEmbeddings) -> Tensor:
        return embeddings.pixels.float()

    def decode_ab(self, logits: Tensor) -> Tensor:
        return self._scale_chroma(AB_LIMIT * logits.tanh())

    def _project_patches(self, features: Tensor, row_count: int) -> Tensor:
        return self.project(features)

    def _regress_ab(self, logits: Tensor, grid: Tensor, pixel_indices: Tensor) -> Tensor:
        return AB_LIMIT * logits.tanh()


def _build_upsampler(width: int) -> nn.Sequential:
    """Table 6 of the appendix."""
    layers: list[nn.Module] = []
    for in_width, out_width in pairwise((width, 256, 128, 64, 32)):
        layers += [nn.ConvTranspose2d(in_width, out_width, 4, stride=2, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(out_width, out_width, 3, padding=1), nn.ReLU()]
        layers += [nn.InstanceNorm2d(out_width)]
    return nn.Sequential(*layers[:-3], nn.Conv2d(32, 2, 3, padding=1))


def _build_linear_head(width: int) -> nn.Sequential:
    scale = LCoDer.pixels_per_patch
    return nn.Sequential(nn.Conv2d(width, 2 * scale**2, 1), nn.PixelShuffle(scale))
