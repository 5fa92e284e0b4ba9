"""Views between token sequences [B, N, C] and channels-last images [B, C, H, W]."""

from torch import Tensor


def to_grid(sequence: Tensor, row_count: int) -> Tensor:
    return sequence.unflatten(1, (row_count, -1)).permute(0, 3, 1, 2)


def to_sequence(grid: Tensor) -> Tensor:
    return grid.permute(0, 2, 3, 1).flatten(1, 2)


def gather_pixels(sequence: Tensor, pixel_indices: Tensor | None) -> Tensor:
    """Selects `pixel_indices` [B, P] from `sequence` [B, N, C]. None selects every pixel."""
    if pixel_indices is None:
        return sequence
    return sequence.gather(1, pixel_indices[..., None].expand(-1, -1, sequence.shape[2]))
