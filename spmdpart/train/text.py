"""Turning text into token ids."""

from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from spmdpart.hub.tokenizer import read_tokenizer

Ids = NDArray[np.int32]
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(Protocol):
    """The id `boundary` ends each text. `start` is what generation puts before a prompt, such as a BOS."""

    boundary: int
    start: tuple[int, ...]

    def encode(self, texts: list[str]) -> list[Ids]: ...


class Bytes:
    boundary = 256
    start: tuple[int, ...] = ()

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]


class TokenizerFile:
    """A `tokenizer.json`. If it has no token that ends a text, the first id past its vocabulary serves."""

    def __init__(self, path: Path, ends: Iterable[int] = ()) -> None:
        self._tokenizer = read_tokenizer(path)
        vocabulary = self._tokenizer.get_vocab()
        ends = sorted(ends) or [vocabulary[token] for token in END_TOKENS if token in vocabulary]
        self.boundary: int = ends[0] if ends else max(vocabulary.values(), default=-1) + 1
        sample = self._tokenizer.encode(f"a {min(vocabulary, default='')}")
        self.start = tuple(sample.ids[: len(list(takewhile(bool, sample.special_tokens_mask)))])

    def encode(self, texts: list[str]) -> list[Ids]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]
