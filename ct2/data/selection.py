"""Decides each decoded photo's split, and whether it is kept."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ct2.data.captioned import has_color_pair
from ct2.data.manifest import KEPT, REJECTED, VAL5K_SPLIT
from ct2.data.splits import HASH_COLUMNS, find_groups, select_val_groups

# Limits `min_colorfulness` for validation. The gray input scores up to 50 dB on a photo below the
# lower limit, and the upper one keeps a filter for vivid training photos from biasing the scores.
_VAL_COLORFULNESS_LIMITS = 3, 10


@dataclass(frozen=True)
class SelectionRules:
    val_share: float | None  # None splits by source
    min_colorfulness: float = 0
    min_color_variation: float = 0
    min_hue_spread: float = 0
    is_captioned: bool = False
    needs_color: bool = False


def select_photos(
    rows: pd.DataFrame,
    rules: SelectionRules,
    trained: pd.DataFrame | None = None,
    previous: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Sets each decoded photo's group, split, status and cause.

    `trained` has the HASH_COLUMNS of the photos that a model was trained on, whose groups are never
    used for validation. `previous` is the preceding manifest.
    """
    rows = rows.sort_values(["source", "name"], ignore_index=True)
    columns = ["source", "name", "captions", "colorfulness", "width", "height"]
    columns += ["color_variation", "hue_spread"]
    photos = rows.loc[rows["content"] != "", columns + HASH_COLUMNS]
    photos["group"], is_trained = find_groups(photos, rows[:0] if trained is None else trained)
    if rules.val_share is None:
        in_val = photos["source"] == "val"
    else:
        previous = rows[:0] if previous is None else previous
        in_val = select_val_groups(photos, rules.val_share, previous) & ~is_trained
    cause = _find_causes(photos, rules, in_val, is_trained)
    rows.loc[photos.index, "group"] = photos["group"]
    rows.loc[photos.index, "split"] = np.where(in_val, "val", "train")
    rows.loc[photos.index, "cause"] = cause
    rows.loc[photos.index, "status"] = np.where(cause == "", KEPT, REJECTED)
    return rows


def retain_val_files(rows: pd.DataFrame, min_file_count: int) -> None:
    """Moves one copy of each rejected validation photo to VAL5K_SPLIT, so that it is stored."""
    files = rows.loc[rows["split"] == "val", ["content", "status"]]
    if len(files) >= min_file_count:
        unique = files.sort_values("status", kind="stable").drop_duplicates("content")  # kept first
        rows.loc[unique.index[unique["status"] != KEPT], "split"] = VAL5K_SPLIT


def _find_causes(
    photos: pd.DataFrame, rules: SelectionRules, in_val: pd.Series, is_trained: pd.Series
) -> pd.Series:
    """Returns each photo's cause of rejection, or "". A later cause replaces an earlier one."""
    names, cause = photos["name"], pd.Series("", photos.index, dtype=str)
    uncaptioned = (photos["captions"] == "") & rules.is_captioned
    first_name = names.groupby([in_val, photos["content"], uncaptioned]).transform("first")
    cause = cause.mask(first_name != names, "duplicate: of " + first_name)
    if rules.is_captioned and rules.needs_color:
        colorless = ~photos["captions"].map(has_color_pair).astype(bool)
        cause = cause.mask(~in_val & colorless, "no color in its captions")
    cause = cause.mask(uncaptioned, "no caption")
    cause = cause.mask(~in_val & (photos["hue_spread"] < rules.min_hue_spread), "single hue")
    is_toned = photos["color_variation"] < rules.min_color_variation
    cause = cause.mask(~in_val & is_toned, "low color variation")
    val_threshold = np.clip(rules.min_colorfulness, *_VAL_COLORFULNESS_LIMITS)
    thresholds = np.where(in_val, val_threshold, rules.min_colorfulness)
    cause = cause.mask(photos["colorfulness"] < thresholds, "near-gray")

    val_names = photos[in_val & ~is_trained].groupby("group")["name"].first()
    val_name = photos["group"].map(val_names).astype(str).fillna("")
    cause = cause.mask(~in_val & (val_name != ""), "in the validation set: as " + val_name)
    cause = cause.mask(in_val & is_trained, "already trained on")

    # The gate's confidence intervals assume independent photos, so a group keeps its largest.
    val = photos[in_val & (cause == "")]
    val = val.loc[(val["width"] * val["height"]).sort_values(ascending=False, kind="stable").index]
    largest_name = val.groupby("group")["name"].transform("first")
    copies = largest_name[largest_name != val["name"]]
    cause.loc[copies.index] = "near-duplicate: of " + copies
    return cause
