"""One self-contained HTML page for an evaluation, or for a comparison of two models."""

import base64
import math
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ct2.metrics import CHAMPION, DIFFERENCE, GRAY, MODEL, ORIGINAL
from ct2.metrics.accumulator import MetricAccumulator
from ct2.metrics.gate import describe_difference
from ct2.metrics.plots import plot_distributions

_GALLERY_SIZE = 6
# The title, the better direction, and the number of decimals.
_METRICS = {
    "fid": ("FID", "↓", 2),
    "frechet_vgg": ("Fréchet distance, VGG", "↓", 2),
    "lpips": ("LPIPS", "↓", 3),
    "psnr": ("PSNR, dB", "↑", 2),
    "ssim": ("SSIM", "↑", 3),
    "colorfulness": ("Colorfulness", "", 1),
    "delta_colorfulness": ("Δ colorfulness", "↓", 1),
    "chroma_correlation": ("Chroma correlation", "↑", 2),
    "color_variation": ("Color variation", "", 1),
    "toned": ("Fraction that looks gray or toned", "↓", 2),
    "damage_shift": ("Color shift under damage", "↓", 2),
    "r_precision": ("R-precision", "↑", 3),
    "occm_accuracy": ("OCCM accuracy", "↑", 3),
    "swap_followed": ("Color swaps followed", "↑", 3),
    "swap_area": ("Fraction of the photo that a swap changes", "", 3),
}
_MIN_FID_PHOTOS = 2_000
# Table 1 of Weng et al. 2022, which is measured on the val5k protocol.
_PAPER_METRICS = ("fid", "psnr", "ssim", "lpips", "colorfulness", "delta_colorfulness")
_PAPER_SCORES = {
    "CT²": (5.51, 23.50, 0.92, 0.19, 38.48, 2.17),
    "CIC": (8.72, 22.64, 0.91, 0.22, 31.60, 4.72),
    "DeOldify": (9.45, 21.12, 0.83, 0.24, 22.70, 13.62),
    "ChromaGAN": (7.66, 23.35, 0.90, 0.21, 27.88, 8.43),
    "InstColor": (8.06, 23.28, 0.91, 0.21, 24.87, 11.44),
    "GCP": (5.95, 21.68, 0.88, 0.23, 32.98, 3.34),
    "SwinIR": (12.26, 21.54, 0.78, 0.31, 16.57, 19.75),
    "Uformer": (10.09, 22.82, 0.86, 0.22, 17.98, 18.33),
    "MAE": (9.45, 23.35, 0.87, 0.21, 20.60, 15.72),
    "ColTran": (6.44, 20.95, 0.80, 0.29, 34.50, 2.24),
}
_COLUMNS = {
    MODEL: "Scored",
    CHAMPION: "Champion",
    DIFFERENCE: "Difference",
    GRAY: "Gray input",
    ORIGINAL: "Originals",
}
_COMPARISON_COLUMNS = {"a": "A", "b": "B", DIFFERENCE: "B − A"} | {
    subject: _COLUMNS[subject] for subject in (GRAY, ORIGINAL)
}


class Gallery(NamedTuple):
    title: str
    photo_indices: list[int]


def select_galleries(
    accumulator: MetricAccumulator, photo_count: int, baseline: str
) -> list[Gallery]:
    """Ranks by the gain over `baseline`: the gray input, or model A of a comparison."""
    values = accumulator.per_photo
    metric = next(m for m in ("lpips", "psnr", "color_variation") if (MODEL, m) in values)
    sign = -1 if metric == "lpips" else 1
    gain = sign * np.subtract(values[MODEL, metric], values[baseline, metric])
    ranked, name = np.argsort(-gain, kind="stable").tolist(), _METRICS[metric][0].split(",")[0]
    count = max(1, min(_GALLERY_SIZE, photo_count // 2))
    sample = np.random.default_rng(0).permutation(photo_count)[: 2 * _GALLERY_SIZE].tolist()
    comparison = "over the gray input" if baseline == GRAY else "by B over A"
    return [
        Gallery("Random photos", sample),
        Gallery(f"Best: most {name} gained {comparison}", ranked[:count]),
        Gallery(f"Worst: least {name} gained {comparison}", ranked[::-1][:count]),
    ]


def build_score_table(summary: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    scores = summary["scores"]
    titles = _COLUMNS if MODEL in scores else _COMPARISON_COLUMNS
    columns = [subject for subject in titles if subject in scores]

    def format_cell(subject: str, metric: str) -> str:
        score, decimals = scores[subject].get(metric), _METRICS[metric][2]
        if score is None:
            return ""
        sign, decimals = ("+", decimals + 1) if subject == DIFFERENCE else ("", decimals)
        margin = f" ±\u00a0{score['margin']:.{decimals}f}" if score.get("margin") else ""
        return f"{score['value']:{sign}z.{decimals}f}{margin}"

    rows = [
        [_format_title(metric, summary), *(format_cell(subject, metric) for subject in columns)]
        for metric in _METRICS
        if any(metric in scores[subject] for subject in columns)
    ]
    return ["", *(titles[subject] for subject in columns)], rows


def describe_comparison(summary: dict[str, Any]) -> str:
    """Names the model whose LPIPS is lower by more than the confidence interval."""
    difference = summary["scores"][DIFFERENCE]["lpips"]
    winner = "B" if difference["value"] < 0 else "A"
    is_significant = abs(difference["value"]) > difference.get("margin", math.inf)
    verdict = f"{winner} is" if is_significant else "Neither model is"
    return f"{verdict} significantly better (B − A: {describe_difference(difference)})"


def get_fid_warning(summary: dict[str, Any]) -> str | None:
    if "fid" not in summary["scores"][GRAY] or summary["photos"] >= _MIN_FID_PHOTOS:
        return None
    return f"FID on {summary['photos']:,} photos is mostly bias; use at least {_MIN_FID_PHOTOS:,}"


def _format_title(metric: str, summary: dict[str, Any]) -> str:
    title, direction, _ = _METRICS[metric]
    photo_count = f" on {summary['photos']:,} photos" if metric == "fid" else ""
    return f"{title}{photo_count} {direction}".strip()


def _build_paper_table(summary: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    scores = summary["scores"][MODEL]
    measured = [f"{scores[m]['value']:.2f}" if m in scores else "" for m in _PAPER_METRICS]
    published = ([name, *(f"{v:.2f}" for v in values)] for name, values in _PAPER_SCORES.items())
    header = ["", *(_format_title(metric, summary) for metric in _PAPER_METRICS)]
    return header, [[_COLUMNS[MODEL], *measured], *published]


def render_report(
    summary: dict[str, Any],
    accumulator: MetricAccumulator,
    galleries: list[Gallery],
    jpegs: dict[int, dict[str, bytes]],
) -> bytes:
    planes = {"Predicted": accumulator.histograms[MODEL], "True": accumulator.histograms[ORIGINAL]}
    return _render_page(
        "report.html",
        summary,
        paper_table=summary["protocol"].startswith("val5k") and _build_paper_table(summary),
        galleries=_build_cards(accumulator, galleries, jpegs),
        distributions=_build_data_uri("png", plot_distributions(planes)),
    )


def render_comparison(
    summary: dict[str, Any],
    accumulator: MetricAccumulator,
    galleries: list[Gallery],
    jpegs: dict[int, dict[str, bytes]],
) -> bytes:
    """In `accumulator` and `jpegs`, model A is CHAMPION and model B is MODEL."""
    cards = _build_cards(accumulator, galleries, jpegs)
    verdict = describe_comparison(summary)
    return _render_page("comparison.html", summary, verdict=verdict, galleries=cards)


def _render_page(template: str, summary: dict[str, Any], **values: Any) -> bytes:
    loader = jinja2.PackageLoader("ct2.metrics", "templates")
    page = jinja2.Environment(loader=loader, autoescape=True).get_template(template)
    return page.render(
        summary,
        score_table=build_score_table(summary),
        fid_warning=get_fid_warning(summary),
        extractors={_METRICS[metric][0]: text for metric, text in summary["extractors"].items()},
        **values,
    ).encode()


def _build_cards(
    accumulator: MetricAccumulator, galleries: list[Gallery], jpegs: dict[int, dict[str, bytes]]
) -> list[tuple[str, list[dict[str, Any]]]]:
    def describe_scores(index: int, subject: str) -> str:
        return " · ".join(
            template.format(values[index])
            for metric, template in (("lpips", "LPIPS {:.3f}"), ("psnr", "{:.2f}\u00a0dB"))
            if (values := accumulator.per_photo.get((subject, metric)))
        )

    def build_card(index: int) -> dict[str, Any]:
        images = {subject: _build_data_uri("jpeg", p) for subject, p in jpegs[index].items()}
        scores = {subject: describe_scores(index, subject) for subject in images}
        return {"name": accumulator.names[index], "scores": scores, **images}

    return [(title, list(map(build_card, indices))) for title, indices in galleries]


def _build_data_uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
