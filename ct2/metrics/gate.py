"""Decides whether a model may become the champion. Each check is written so that NaN fails it."""

import math

from ct2.metrics import CHAMPION, DIFFERENCE, GRAY, MODEL, ORIGINAL, RETENTION, Scores

# Relative to the originals. Short training runs reach 0.5, and the paper's model has 1.06.
_MIN_COLORFULNESS, _MAX_COLORFULNESS = 0.35, 1.4
_MIN_CORRELATION = 0.3  # a uniform tint reaches 0.2, because blacks and whites stay neutral
_MAX_PSNR_LOSS = 4.0  # dB below the gray input; the paper's ablations lose 2.5


def list_gate_failures(scores: Scores, tolerance: float, keep_colorfulness: float) -> list[str]:
    """Returns no failure if the model passes."""
    model = {metric: estimate["value"] for metric, estimate in scores[MODEL].items()}
    target = scores[ORIGINAL]["colorfulness"]["value"]
    colorfulness, correlation = model["colorfulness"], model["chroma_correlation"]
    psnr_loss = scores[GRAY]["psnr"]["value"] - model["psnr"]
    comparison = f"colorfulness {colorfulness:.1f} against the originals' {target:.1f}"
    checks = {
        f"nearly gray: {comparison}": colorfulness >= _MIN_COLORFULNESS * target,
        f"oversaturated: {comparison}": colorfulness <= _MAX_COLORFULNESS * target,
        f"chroma correlation {correlation:.2f} is too low": correlation >= _MIN_CORRELATION,
        f"PSNR is {psnr_loss:.1f} dB below the gray input's": psnr_loss <= _MAX_PSNR_LOSS,
    }
    if CHAMPION in scores:
        checks |= _compare_with_champion(scores, tolerance)
        # A decrease toward the originals' colorfulness is not a regression.
        baseline = scores[CHAMPION]["colorfulness"]["value"]
        message = f"colorfulness {colorfulness:.1f} is below the champion's {baseline:.1f}"
        checks[message] = colorfulness >= keep_colorfulness * min(baseline, target)
    return [message for message, passed in checks.items() if not passed]


def describe_difference(estimate: dict[str, float]) -> str:
    margin, photo_count = estimate.get("margin", math.inf), estimate["photos"]
    return f"LPIPS {estimate['value']:+.4f} ± {margin:.4f} on {photo_count:,} photos"


def _compare_with_champion(scores: Scores, tolerance: float) -> dict[str, bool]:
    difference = scores[DIFFERENCE]["lpips"]
    allowed_loss = tolerance * scores[CHAMPION]["lpips"]["value"]
    problem = "a loss may exceed promote.tolerance" if tolerance else "no significant improvement"
    upper_bound = difference["value"] + difference.get("margin", math.inf)
    checks = {f"{problem}: {describe_difference(difference)}": upper_bound < allowed_loss}
    if retention := scores.get(RETENTION, {}).get("lpips"):
        message = f"worse on the champion's validation set: {describe_difference(retention)}"
        checks[message] = retention["value"] - retention.get("margin", math.inf) <= allowed_loss
    # A Fréchet distance has no per-photo values, and so no interval. Its noise falls with 1/sqrt(n).
    allowed_ratio = 1 + tolerance + 1 / math.sqrt(difference["photos"])
    for metric in filter(scores[CHAMPION].__contains__, ("frechet_vgg", "fid")):
        value, baseline = (scores[subject][metric]["value"] for subject in (MODEL, CHAMPION))
        message = f"{metric} {value:.4f} is worse than the champion's {baseline:.4f}"
        checks[message] = value <= baseline * allowed_ratio
    return checks
