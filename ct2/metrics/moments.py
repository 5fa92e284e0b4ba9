"""The mean and covariance of features, and the Fréchet distance between two sets of them."""

from typing import Any

import numpy as np


class Moments:
    def __init__(self) -> None:
        self.count = 0
        self.total: Any = 0  # [D]
        self.products: Any = 0  # [D, D]

    def add_rows(self, features: np.ndarray) -> None:
        rows = features.astype(np.float64)
        self.count += len(rows)
        self.total += rows.sum(axis=0)
        self.products += rows.T @ rows

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count

    @property
    def covariance(self) -> np.ndarray:
        return (self.products - np.outer(self.total, self.mean)) / max(1, self.count - 1)


def compute_frechet_distance(a: Moments, b: Moments) -> float:
    # The trace of sqrt(AB) comes from a symmetric matrix with the same eigenvalues. This stays
    # real and stable when there are fewer photos than features.
    values, vectors = np.linalg.eigh(a.covariance)
    root = vectors * np.sqrt(values.clip(0))
    cross_trace = np.sqrt(np.linalg.eigvalsh(root.T @ b.covariance @ root).clip(0)).sum()
    trace = np.trace(a.covariance) + np.trace(b.covariance) - 2 * cross_trace
    return max(0.0, float(((a.mean - b.mean) ** 2).sum() + trace))
