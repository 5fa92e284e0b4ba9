"""Caption augmentation: inserts a second object-color pair, because few captions have two."""

import numpy as np

from ct2.captions.pairs import Caption
from ct2.captions.words import MAX_LETTERS, MAX_WORDS

_CONNECTORS = (["and"], ["and", "a"], ["with", "a"], ["beside", "a"], ["near", "the"])


def splice_phrase(others: list[Caption], caption: Caption, rng: np.random.Generator) -> Caption:
    """Inserts a color and its noun from `others` before or after a pair of `caption`."""
    words = caption.text.split()
    phrases = [
        (other_words[color], other_words[noun])
        for other in others
        for other_words in [other.text.split()]
        for noun, color in other.pairs
        if color < noun and other_words[color] not in words and other_words[noun] not in words
    ]
    nouns = [noun for noun, color in caption.pairs if color < noun]
    if not nouns or not phrases:
        return caption
    noun, phrase = nouns[rng.integers(len(nouns))], phrases[rng.integers(len(phrases))]
    connector = _CONNECTORS[rng.integers(len(_CONNECTORS))]
    if rng.random() < 0.5:
        index = color = min(c for o, c in caption.pairs if o == noun)
        inserted = [*phrase, *connector]
    else:
        index, color, inserted = noun + 1, noun + 1 + len(connector), [*connector, *phrase]
    words[index:index] = inserted
    if len(words) > MAX_WORDS or sum(map(len, words)) > MAX_LETTERS:
        return caption
    shift = len(inserted)
    pairs = [(o + shift * (o >= index), c + shift * (c >= index)) for o, c in caption.pairs]
    return caption._replace(text=" ".join(words), pairs=[*pairs, (color + 1, color)])
