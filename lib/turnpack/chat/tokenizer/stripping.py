"""Added tokens that take in the white space beside them, as Phi-3's `<|assistant|>` does.

Such a token stands for its own spelling alone. A span that reaches only the white space does not hold it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnpack.chat.tokenizer.batch import TextBatch, TokenBatch


@dataclass(frozen=True)
class StrippingTokens:
    """By id, the spellings of the added tokens that may take in white space on their `left` and on their `right`."""

    left: Mapping[int, str]
    right: Mapping[int, str]

    @classmethod
    def of(cls, tokenizer: Any) -> "StrippingTokens":
        added = {
            number: token for number, token in tokenizer.get_added_tokens_decoder().items() if token.content.strip()
        }
        return cls(  # a normalised token can gain the space that SentencePiece puts before a text
            {number: token.content.strip() for number, token in added.items() if token.lstrip or token.normalized},
            {number: token.content.strip() for number, token in added.items() if token.rstrip},
        )

    def narrow(self, batch: TextBatch, tokens: TokenBatch) -> TokenBatch:
        """Takes such a token off either end of a span that reaches only its white space."""
        if not (self.left or self.right):
            return tokens
        spans, owners = tokens.spans.copy(), batch.owners
        filled = np.flatnonzero(spans[:, 0] < spans[:, 1])
        firsts, lasts = tokens.ids[spans[filled] + tokens.offsets[owners[filled], None] - [0, 1]].T
        for at in np.flatnonzero(np.isin(firsts, list(self.right))).tolist():
            span = filled[at]
            spans[span, 0] += _follows(batch.texts[owners[span]], int(batch.spans[span, 0]), self.right[firsts[at]])
        for at in np.flatnonzero(np.isin(lasts, list(self.left))).tolist():
            span = filled[at]
            spans[span, 1] -= _precedes(batch.texts[owners[span]], int(batch.spans[span, 1]), self.left[lasts[at]])
        return tokens._replace(spans=np.maximum.accumulate(spans, axis=1))


def _is_space(character: str) -> bool:
    """As `tokenizers` has it. Python counts four separators more."""
    return character.isspace() and character not in "\x1c\x1d\x1e\x1f"


def _follows(text: str, start: int, token: str) -> bool:
    """Whether `start` lies in the white space after the token."""
    at = start + 1
    while at and _is_space(text[at - 1]):
        at -= 1
    return at <= start and text.endswith(token, 0, at)


def _precedes(text: str, stop: int, token: str) -> bool:
    """Whether `stop` lies in the white space before the token."""
    at = stop - 1
    while at < len(text) and _is_space(text[at]):
        at += 1
    return at >= stop and text.startswith(token, at)
