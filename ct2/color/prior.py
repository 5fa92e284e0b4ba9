"""Color statistics of the training set: token probabilities, class weights and luminance masks."""

from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ct2.color.tokens import BAND_COUNT, TOKEN_COUNT

Token = Annotated[int, Field(ge=0, lt=TOKEN_COUNT)]
Positive = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PerToken = Annotated[list[Positive], Field(min_length=TOKEN_COUNT, max_length=TOKEN_COUNT)]
Allowed = Annotated[list[Token], Field(min_length=1)]


class ColorPrior(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    probabilities: PerToken
    class_weights: PerToken
    # The allowed tokens of each luminance band.
    masks: Annotated[list[Allowed], Field(min_length=BAND_COUNT, max_length=BAND_COUNT)]

    @classmethod
    def from_probabilities(
        cls, probabilities: np.ndarray, masks: np.ndarray, uniform_share: float
    ) -> ColorPrior:
        """Computes Zhang et al.'s class weights: the inverse of the prior mixed with a uniform."""
        prior = probabilities / probabilities.sum()
        weights = 1 / ((1 - uniform_share) * prior + uniform_share / TOKEN_COUNT)
        return cls(
            probabilities=prior.tolist(),
            class_weights=(weights / (prior @ weights)).tolist(),
            masks=[np.flatnonzero(mask).tolist() for mask in masks],
        )

    @classmethod
    def create_uniform(cls) -> ColorPrior:
        masks = np.ones((BAND_COUNT, TOKEN_COUNT), bool)
        return cls.from_probabilities(np.ones(TOKEN_COUNT), masks, 1)

    @classmethod
    def from_counts(cls, counts: np.ndarray, coverage: float, uniform_share: float) -> ColorPrior:
        """Builds masks from `counts` [band, token]: the most frequent tokens, up to `coverage`."""
        order = np.argsort(-counts, axis=1, kind="stable")
        sorted_counts = np.take_along_axis(counts, order, axis=1)
        preceding = sorted_counts.cumsum(axis=1) - sorted_counts
        masks, totals = np.zeros(counts.shape, bool), counts.sum(axis=1, keepdims=True)
        np.put_along_axis(masks, order, preceding < coverage * totals, 1)
        masks[counts.sum(axis=1) == 0] = True  # an empty band allows every token
        return cls.from_probabilities(counts.sum(axis=0), masks, uniform_share)

    def get_mask_table(self) -> np.ndarray:
        """Returns bool [BAND_COUNT, TOKEN_COUNT], true where the band allows the token."""
        return np.stack([np.isin(np.arange(TOKEN_COUNT), tokens) for tokens in self.masks])

    def merge_masks(self, other: ColorPrior) -> ColorPrior:
        masks = [sorted({*a, *b}) for a, b in zip(self.masks, other.masks, strict=True)]
        return self.model_copy(update={"masks": masks})

    def compute_coverage(self, counts: np.ndarray) -> float:
        """Returns the fraction of the pixels in `counts` whose token the masks allow."""
        return float(counts[self.get_mask_table()].sum() / counts.sum())
