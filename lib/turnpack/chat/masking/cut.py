"""What becomes of an example that is too long."""

import dataclasses
from typing import Literal, TypeAlias

from turnpack.errors import DataError
from turnpack.fields import cut_extras
from turnpack.values import Example

Overlong: TypeAlias = Literal["turns", "truncate", "drop", "raise", "chunk"]
TOO_LONG = "too long"


def cut(example: Example, max_len: int, overlong: Overlong) -> Example:
    """The example in `max_len` tokens. Raises `DataError` if it may not be cut, or nothing trained is left."""
    if len(example) <= max_len:
        return example
    length = None if overlong in ("drop", "raise") else _cut_at(example, max_len, overlong)
    if length is None:
        found = f"The example has {len(example):,} tokens, more than max_len={max_len:,}"
        why = {"turns": ", and no whole answer fits", "truncate": ", and no trained token fits"}.get(overlong, "")
        other = next((way for way in ("turns", "truncate") if _cut_at(example, max_len, way)), None)
        advice = f"Raise max_len, or set overlong={other!r}" if other else "Raise max_len"
        advice += ". To train all of a plain text, give prepare overlong='chunk'" * is_plain_text(example)
        raise DataError(f"{found}{why}. {advice}.", reason=TOO_LONG, origin=example.origin)

    items = example.media.items if example.media else ()
    ends = tuple(int(end) for end in example.turn_ends if end <= max_len)
    kept = tuple(item for item in items if item.stop <= length)
    media = dataclasses.replace(example.media, items=kept) if example.media and kept else None
    tokens, weights = example.tokens[:length], example.weights[:length]
    extras = cut_extras(example.extras, 0, length)
    return dataclasses.replace(example, tokens=tokens, weights=weights, turn_ends=ends, media=media, extras=extras)


def is_plain_text(example: Example) -> bool:
    """Whether every token is a target, so that no part is a prompt which the rest depends on."""
    return example.media is None and example.preference is None and bool(example.weights[1:].all())


def chunks(example: Example, max_len: int) -> list[Example]:
    """Pieces of at most `max_len` tokens, in which each target is trained exactly once.

    Nothing predicts a piece's first token, so that repeats the last token of the piece before.

    >>> [piece.tokens.tolist() for piece in chunks(Example([1, 2, 3, 4, 5, 6], [0, 1, 1, 1, 1, 1]), 3)]
    [[1, 2, 3], [3, 4, 5], [5, 6]]
    """

    def piece(start: int, stop: int) -> Example:
        weights = example.weights[start:stop].copy()
        weights[0] = 0
        ends = tuple(int(end) - start for end in example.turn_ends if start + 1 < end <= stop)
        extras = cut_extras(example.extras, start, stop)
        return dataclasses.replace(
            example, tokens=example.tokens[start:stop], weights=weights, turn_ends=ends, extras=extras
        )

    return [piece(start, start + max_len) for start in range(0, len(example) - 1, max_len - 1)]


def _cut_at(example: Example, max_len: int, way: str) -> int | None:
    """The length to keep, if any of it is trained. A cut within an image or a clip goes by whole answers instead."""
    items = example.media.items if example.media else ()
    whole_turns = way == "turns" or any(item.start < max_len < item.stop for item in items)
    length = max((int(end) for end in example.turn_ends if end <= max_len), default=0) if whole_turns else max_len
    return length if example.weights[1:length].any() else None
