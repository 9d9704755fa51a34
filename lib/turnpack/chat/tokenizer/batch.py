"""What a tokenizer is given and what it gives back, for many texts at once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from turnpack.values import Ints

Span: TypeAlias = tuple[int, int]
"""A start and a stop."""


@dataclass(frozen=True, eq=False)
class TextBatch:
    """Texts to tokenize, and spans of their characters whose tokens are wanted.

    Attributes:
        literals: For each text, the spans at which a special token's spelling is plain text.
        spans: `[n, 2]`, the start and stop of each span in the characters of its own text.
        counts: For each text, the number of its spans.
    """

    texts: Sequence[str]
    literals: Sequence[Sequence[Span]]
    spans: Ints
    counts: Ints

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        """Texts that have no literals and no spans."""
        return cls(texts, [()] * len(texts), np.zeros((0, 2), np.int64), np.zeros(len(texts), np.int64))

    @functools.cached_property
    def owners(self) -> Ints:
        """For each span, the index of its text."""
        return np.arange(len(self.texts)).repeat(self.counts)

    @functools.cached_property
    def non_ascii(self) -> list[int]:
        """The indices of the texts whose characters are not all single bytes."""
        return [index for index, text in enumerate(self.texts) if not text.isascii()]

    def select(self, chosen: NDArray[np.bool_]) -> "TextBatch":
        indices = np.flatnonzero(chosen).tolist()
        texts, literals = [self.texts[index] for index in indices], [self.literals[index] for index in indices]
        return TextBatch(texts, literals, self.spans[chosen[self.owners]], self.counts[chosen])


class TokenBatch(NamedTuple):
    """The tokens of a `TextBatch`, end to end. Those of text `i` are `ids[offsets[i]:offsets[i + 1]]`.

    Attributes:
        spans: `[n, 2]`, for each span of characters the tokens that touch it, counted from the start of its text.
    """

    ids: NDArray[np.int32]
    offsets: Ints
    spans: Ints

    @classmethod
    def joined(cls, ids: Sequence[Any], spans: Any) -> Self:
        """From each text's ids, and all the spans."""
        arrays = [np.asarray(own, np.int32) for own in ids]
        flat, offsets = np.concatenate([np.zeros(0, np.int32), *arrays]), np.cumsum([0, *map(len, arrays)])
        return cls(flat, offsets, np.asarray(spans, np.int64).reshape(-1, 2))

    def ids_of(self, index: int) -> NDArray[np.int32]:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]
