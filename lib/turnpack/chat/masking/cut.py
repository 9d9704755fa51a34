"""What becomes of an example that is too long."""

import dataclasses
from typing import Literal, TypeAlias

from turnpack.errors import DataError
from turnpack.values import Example

Overlong: TypeAlias = Literal["turns", "truncate", "drop", "raise"]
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
        raise DataError(f"{found}{why}. {advice}.", reason=TOO_LONG, origin=example.origin)

    images = example.media.images if example.media else ()
    ends = tuple(int(end) for end in example.turn_ends if end <= max_len)
    kept = tuple(image for image in images if image.stop <= length)
    media = dataclasses.replace(example.media, images=kept) if example.media and kept else None
    tokens, weights = example.tokens[:length], example.weights[:length]
    return dataclasses.replace(example, tokens=tokens, weights=weights, turn_ends=ends, media=media)


def _cut_at(example: Example, max_len: int, way: str) -> int | None:
    """The length to keep, if any of it is trained. A cut that would part an image goes by whole answers instead."""
    images = example.media.images if example.media else ()
    whole_turns = way == "turns" or any(image.start < max_len < image.stop for image in images)
    length = max((int(end) for end in example.turn_ends if end <= max_len), default=0) if whole_turns else max_len
    return length if example.weights[1:length].any() else None
