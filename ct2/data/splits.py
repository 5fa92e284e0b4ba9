"""Assigns whole groups of near-duplicates to the training or the validation split."""

import numpy as np
import pandas as pd

from ct2.data.near_duplicates import HASH_BYTES, group_hashes

HASH_COLUMNS = ["content", "perceptual_hash"]


def find_groups(photos: pd.DataFrame, others: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Returns each photo's group, and whether that group includes one of `others`.

    Both frames have HASH_COLUMNS. A group is named after one member's `content`. A row of `others`
    that has no perceptual hash matches only by `content`.
    """
    hashed = others.loc[others["perceptual_hash"] != "", HASH_COLUMNS]
    unique = pd.concat([photos[HASH_COLUMNS], hashed]).drop_duplicates("content")
    # The first 8 hex digits determine the split, so they must not select a group's name.
    unique = unique.sort_values("content", key=lambda content: content.str[8:], ignore_index=True)
    hashes = np.frombuffer(bytes.fromhex("".join(unique["perceptual_hash"])), np.uint8)
    labels, contents = group_hashes(hashes.reshape(-1, HASH_BYTES)), pd.Index(unique["content"])
    photo_labels = labels[contents.get_indexer(photos["content"])]
    other_indices = contents.get_indexer(others["content"])
    has_other = np.isin(photo_labels, labels[other_indices[other_indices >= 0]])
    return pd.Series(contents[photo_labels], photos.index), pd.Series(has_other, photos.index)


def select_val_groups(photos: pd.DataFrame, val_share: float, previous: pd.DataFrame) -> pd.Series:
    """Returns whether each photo's group is in the validation split.

    A group keeps the split that a member has in the `previous` manifest, and a photo that joins
    groups of both splits puts them in training. A new group's name determines its split.
    """
    was_train = previous["split"] == "train"

    def has_member(contents: pd.Series) -> pd.Series:
        is_member = pd.Index(contents.unique()).get_indexer(photos["content"]) >= 0
        return pd.Series(is_member, photos.index).groupby(photos["group"]).transform("any")

    in_val = photos["group"] < f"{int(val_share * 16**8):08x}"
    in_val |= has_member(previous.loc[~was_train, "content"])
    return in_val & ~has_member(previous.loc[was_train, "content"])
