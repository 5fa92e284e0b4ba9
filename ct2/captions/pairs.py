"""Extracts object-color pairs by rule, as OCCM labels for captions without annotations."""

from typing import NamedTuple

from ct2.captions.words import split_words

HUES = ("red", "orange", "yellow", "green", "blue", "purple", "pink")


def _parse_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLORS = frozenset(HUES) | _parse_word_set(
    "black white gray grey brown tan beige gold golden silver cream teal turquoise cyan aqua navy "
    "maroon violet lavender magenta crimson khaki olive blond blonde"
)
_MODIFIERS = _parse_word_set(  # may occur between a color and its noun
    "and or colored coloured color striped stripe spotted checkered plaid patterned floral "
    "flowered polka dot dotted hooded sleeved sleeve sleeveless long short little small big large "
    "tall old young light dark bright pale neon plastic wooden metal rubber leather inflatable "
    "fluffy furry shaggy curly painted t tee winter sports toy"
)
_ADJECTIVES = COLORS | _MODIFIERS
_NON_NOUNS = _parse_word_set(
    "a an the is are was were be has have had in on at with by of to from for into onto over "
    "under near next beside behind through across down up while as that who which his her their "
    "its s one ones all dressed wears wear stands sits runs walks plays holds looks jumps rides"
)
_ING_NOUNS = _parse_word_set(
    "building clothing swing ring railing awning ceiling painting string wing"
)
# Nouns with an inherent color, which recoloring and the color swap test exclude.
_FIXED_COLOR_NOUNS = _parse_word_set(
    "grass grassy sky skies water waters ocean sea lake river pool field fields lawn hill hills "
    "tree trees leaves forest bush bushes plants meadow mountain mountains valley hair haired "
    "head headed eyes eyed dog dogs sunset"
)
COLORLESS_WARNING = "has no object-color pair, such as `a red car`, and will have little effect"


class Caption(NamedTuple):
    text: str  # normalized
    pairs: list[tuple[int, int]]  # (object, color) word indices
    pairs_from: str  # "file" or "rule"

    @classmethod
    def from_text(cls, text: str) -> Caption:
        words = split_words(text)
        pairs = ((_find_object(words, i), i) for i, word in enumerate(words) if word in COLORS)
        return cls(" ".join(words), [(o, c) for o, c in pairs if o is not None], "rule")

    def find_variable_hues(self) -> list[int]:
        """Returns the word indices of the hues whose object has no inherent color."""
        words = self.text.split()
        return [c for o, c in self.pairs if words[c] in HUES and words[o] not in _FIXED_COLOR_NOUNS]


def is_colorless(text: str) -> bool:
    return not Caption.from_text(text).pairs


def build_negative_caption(text: str) -> str:
    """Rotates the hue words of `text`, giving the negative caption for guidance."""
    words = text.split()
    hues = list(dict.fromkeys(word for word in words if word in HUES))
    replacements = dict(zip(hues, hues[1:] + hues[:1], strict=True))
    return " ".join(replacements.get(word, word) for word in words)


def _find_object(words: list[str], color_index: int) -> int | None:
    """Returns the index of the noun after the color, or else before it (`a man in red`)."""
    for index in range(color_index + 1, len(words)):
        if words[index] not in _ADJECTIVES:
            if _is_noun(words[index]):
                return index
            break
    preceding = range(color_index - 1, -1, -1)
    return next((i for i in preceding if _is_noun(words[i]) and words[i] not in _ADJECTIVES), None)


def _is_noun(word: str) -> bool:
    return word not in _NON_NOUNS and (not word.endswith("ing") or word in _ING_NOUNS)
