"""Aggregates per-photo measurements into scores. Imports no torch."""

import math
from collections import defaultdict

import numpy as np
import pyarrow as pa

from ct2.color.histogram import BIN_COUNT
from ct2.color.tokens import AB_LIMIT
from ct2.metrics import MODEL, ORIGINAL, Scores
from ct2.metrics.moments import Moments, compute_frechet_distance
from ct2.metrics.photo_scores import estimate_mean

CAPTION = "caption"  # the subject of the captions' embeddings
_DISTRACTOR_COUNT = 99


class MetricAccumulator:
    """Consumes tables with a row per photo, a `name` column, and `SUBJECT/MEASURE` columns."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.per_photo: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.score_tables: list[pa.Table] = []  # `name` and the scores, with their nulls
        self.moments: dict[tuple[str, str], Moments] = defaultdict(Moments)
        self.histograms: dict[str, np.ndarray] = {}  # of ab
        self.embeddings: dict[str, list[np.ndarray]] = defaultdict(list)

    def add_table(self, table: pa.Table) -> None:
        self.names += table["name"].to_pylist()
        score_columns = [field.name for field in table.schema if pa.types.is_floating(field.type)]
        self.score_tables.append(table.select(["name", *score_columns]))
        for column in table.column_names:
            subject, _, measure = column.partition("/")
            values = table[column].drop_null().to_numpy()
            if column in score_columns:
                self.per_photo[subject, measure] += values.tolist()
            elif measure == "embedding":
                self.embeddings[subject] += list(values)
            elif measure == "ab":
                self._add_ab(subject, np.concatenate(values), table[f"{ORIGINAL}/ab"])
            elif measure in ("frechet_vgg", "fid"):
                self.moments[subject, measure].add_rows(np.stack(values))

    def build_photo_table(self) -> pa.Table:
        """Returns a row for each photo. A score that does not apply to a photo is null."""
        return pa.concat_tables(self.score_tables, promote_options="permissive")

    def compute_scores(self) -> Scores:
        """A mean over photos also has `margin`, half the width of its 95% confidence interval."""
        scores: Scores = defaultdict(dict)
        for (subject, metric), values in self.per_photo.items():
            scores[subject][metric] = estimate_mean(np.array(values))
        for subject in self.embeddings.keys() - {CAPTION}:
            images, captions = (np.array(self.embeddings[key]) for key in (subject, CAPTION))
            scores[subject]["r_precision"] = estimate_mean(_compute_hits(images, captions))
        if (MODEL, "psnr") not in self.per_photo:  # the originals have no true colors
            return dict(scores)
        for subject in scores.keys() - {ORIGINAL}:
            actual, expected = (scores[key]["colorfulness"]["value"] for key in (subject, ORIGINAL))
            scores[subject]["delta_colorfulness"] = {"value": abs(actual - expected)}
        for (subject, metric), moments in self.moments.items():
            if metric == "chroma_correlation":
                scores[subject][metric] = {"value": _compute_correlation(moments.covariance)}
            elif subject != ORIGINAL:
                distance = compute_frechet_distance(self.moments[ORIGINAL, metric], moments)
                scores[subject][metric] = {"value": distance}
        return dict(scores)

    def _add_ab(self, subject: str, values: np.ndarray, originals: pa.ChunkedArray) -> None:
        ab = values.reshape(-1, 2)
        bins = (ab + (AB_LIMIT + 1e-3)).astype(int) @ [BIN_COUNT, 1]  # grays share one bin
        counts = np.bincount(bins, minlength=BIN_COUNT**2).reshape(BIN_COUNT, BIN_COUNT)
        self.histograms[subject] = self.histograms.get(subject, 0) + counts
        if subject != ORIGINAL:
            true_ab = np.concatenate(originals.to_numpy()).reshape(-1, 2)
            self.moments[subject, "chroma_correlation"].add_rows(np.hstack([ab, true_ab]))


def _compute_hits(images: np.ndarray, captions: np.ndarray) -> np.ndarray:
    """Returns 1 for each image that is closer to its caption than to 99 other photos' captions."""
    rng, count, hits = np.random.default_rng(0), len(captions), np.empty(len(captions))
    for index, image in enumerate(images):
        offsets = 1 + rng.choice(count - 1, min(_DISTRACTOR_COUNT, count - 1), False)
        hits[index] = (captions[(index + offsets) % count] @ image < captions[index] @ image).all()
    return hits


def _compute_correlation(covariance: np.ndarray) -> float:
    """Correlates predicted and true ab over the sampled pixels. Noise and a uniform tint score 0."""
    # A variance below 1 is rounding noise.
    variances = max(np.trace(covariance[:2, :2]), 1) * max(np.trace(covariance[2:, 2:]), 1)
    return float(np.trace(covariance[:2, 2:]) / math.sqrt(variances))
