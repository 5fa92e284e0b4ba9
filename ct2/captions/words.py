"""Normalizes captions to the model's input: lowercase words without punctuation."""

import re
import unicodedata

from ct2.errors import UsageError

MAX_WORDS = 64
MAX_LETTERS = 440  # with [CLS] and [SEP], any tokenization fits BERT's 512 positions
DEFAULT_CAPTION = "a photo"  # the model's input for a photo without a caption
_WORD = re.compile(r"[^\W_]+")


class CaptionError(UsageError):
    """One caption is invalid."""


def split_words(text: str) -> list[str]:
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    return _WORD.findall("".join(c for c in decomposed if not unicodedata.combining(c)))


def normalize_caption(caption: str) -> str:
    """Joins the words with spaces. Raises CaptionError if empty, too long or not Latin script."""
    limit = f"the limit is {MAX_WORDS} words and {MAX_LETTERS} letters"
    if len(caption) > 100 * MAX_LETTERS:
        raise CaptionError(f"the caption is too long: {limit}")
    words = split_words(caption)
    if not words:
        raise CaptionError("the caption holds no words")
    if len(words) > MAX_WORDS or sum(map(len, words)) > MAX_LETTERS:
        raise CaptionError(f"the caption is too long at {len(words)} words: {limit}")
    for word in words:
        if any(c.isalpha() and "LATIN" not in unicodedata.name(c, "") for c in word):
            raise CaptionError(f"the model reads only English, and the caption holds {word!r}")
    return " ".join(words)
