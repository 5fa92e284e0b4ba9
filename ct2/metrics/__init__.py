"""Scores that do not depend on the number of workers, the promotion gate, and the report."""

# The subjects: the sets of images that are scored.
ORIGINAL, GRAY, MODEL, CHAMPION = "original", "gray", "model", "champion"
# MODEL minus CHAMPION, paired by photo: on all photos, and on those of the champion's own evaluation.
DIFFERENCE, RETENTION = "difference", "retention"
# By subject, metric, and `value`, `margin` or `photos`.
type Scores = dict[str, dict[str, dict[str, float]]]


def flatten_scores(scores: Scores) -> dict[str, float]:
    """Returns MLflow's keys: `psnr`, `psnr_gray`, `psnr_champion`, and each with `_margin`."""
    return {
        "_".join(part for part in (metric, subject, field) if part not in (MODEL, "value")): number
        for subject, metrics in scores.items()
        for metric, estimate in metrics.items()
        for field, number in estimate.items()
    }
