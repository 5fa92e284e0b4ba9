"""Object-color pairs, and the augmentations that use them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ct2.captions.pairs import Caption, build_negative_caption
from ct2.captions.splice import splice_phrase
from ct2.color.lab import to_lab
from ct2.data.recolor import NAMED_HUES, find_named_regions, recolor_regions


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("A red car beside a blue house", ["red car", "blue house"]),
        ("a red and white striped t-shirt", ["red shirt", "white shirt"]),
        ("A man dressed in yellow riding a bike", ["yellow man"]),
        ("The bus is dark green.", ["green bus"]),
        ("red", []),
    ],
)
def test_the_rule_pairs_colors_with_their_objects(text, pairs):
    caption = Caption.from_text(text)
    words = caption.text.split()
    assert [f"{words[color]} {words[noun]}" for noun, color in caption.pairs] == pairs


def test_the_negative_caption_exchanges_the_hues():
    texts = ["a red hat and a blue car", "a red hat", "a black dog", "red"]
    assert list(map(build_negative_caption, texts)) == [
        "a blue hat and a red car",
        *texts[1:],
    ]


@given(st.integers(0, 999))
def test_recoloring_changes_the_named_object_and_its_word_but_not_the_sky(seed):
    rgb = np.full((64, 64, 3), 120, np.uint8)
    rgb[:16], rgb[30:50, 20:40] = (110, 160, 240), (70, 120, 220)
    caption = Caption.from_text("a blue car on green grass")
    recolored, new_caption = recolor_regions(
        rgb, caption, find_named_regions(rgb, caption), np.random.default_rng(seed)
    )
    assert new_caption.text.endswith("car on green grass")
    assert np.array_equal(recolored[:30], rgb[:30])
    ab = to_lab(recolored)[40, 30, 1:]
    similarity = {name: ab @ hue.ab / np.hypot(*hue.ab) for name, hue in NAMED_HUES.items()}
    assert max(similarity, key=similarity.get) == new_caption.text.split()[1]


@given(st.integers(0, 999))
def test_spliced_phrases_keep_each_color_with_its_noun(seed):
    rng = np.random.default_rng(seed)
    captions = [
        Caption.from_text(t) for t in ("a man in a red and white shirt runs", "his green hat")
    ]
    caption = splice_phrase(captions, captions[0], rng)
    words = caption.text.split()
    word_pairs = [(words[color], words[noun]) for noun, color in caption.pairs]
    assert word_pairs == [("red", "shirt"), ("white", "shirt"), ("green", "hat")]
    assert sorted(caption.pairs) == sorted(Caption.from_text(caption.text).pairs)
    near_limit = Caption.from_text("a red hat" + " on" * 60)
    assert splice_phrase([Caption.from_text("blue car")], near_limit, rng) == near_limit
