"""BERT's WordPiece tokenizer, with a matrix that averages subword tokens into words."""

from collections.abc import Sequence

import numpy as np
from tokenizers.models import WordPiece

_START_TOKEN, _END_TOKEN = 101, 102


class CaptionTokenizer:
    def __init__(self, vocabulary: np.ndarray) -> None:
        """`vocabulary` is uint8 [tokens, bytes]: each token in UTF-8, padded with zeros."""
        tokens = vocabulary.view(f"S{vocabulary.shape[1]}")[:, 0]
        self._model = WordPiece({t.decode(): i for i, t in enumerate(tokens)}, unk_token="[UNK]")

    def tokenize(self, captions: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns token IDs [B, T] and the pooling matrix [B, W, T] for normalized captions."""
        rows = [[self._model.tokenize(word) for word in caption.split()] for caption in captions]
        ids = np.zeros((len(rows), 2 + max(sum(map(len, words)) for words in rows)), np.int64)
        pooling = np.zeros((len(rows), max(map(len, rows)), ids.shape[1]), np.float32)
        for row, words in enumerate(rows):
            end = 1
            for index, tokens in enumerate(words):
                span = slice(end, end := end + len(tokens))
                ids[row, span], pooling[row, index, span] = [t.id for t in tokens], 1 / len(tokens)
            ids[row, 0], ids[row, end] = _START_TOKEN, _END_TOKEN
        return ids, pooling
