"""The table of per-photo scores, and the paired differences between two models."""

import math

import numpy as np
import pyarrow as pa
from scipy import special

from ct2.metrics import CHAMPION, MODEL

PHOTO_SCORES_FILE = "photo-scores.parquet"


def estimate_mean(values: np.ndarray) -> dict[str, float]:
    """Returns `value`, and for two or more values `margin`, half the width of the 95% interval."""
    estimate = {"value": math.fsum(values) / len(values)}
    if len(values) > 1:
        standard_error = values.std(ddof=1) / math.sqrt(len(values))
        estimate["margin"] = float(special.stdtrit(len(values) - 1, 0.975) * standard_error)
    return estimate


def estimate_differences(table: pa.Table) -> dict[str, dict[str, float]]:
    """Returns the mean of MODEL minus CHAMPION for each metric, over the photos that have both."""
    differences = {}
    for column in table.column_names:
        subject, _, metric = column.partition("/")
        if subject == MODEL and f"{CHAMPION}/{metric}" in table.column_names:
            pairs = table.select([column, f"{CHAMPION}/{metric}"]).drop_null()
            if len(pairs):
                values = pairs[0].to_numpy().astype(float) - pairs[1].to_numpy()
                differences[metric] = estimate_mean(values) | {"photos": len(pairs)}
    return differences
