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
    found = f"The example has {len(example):,} tokens, more than max_len={max_len:,}"
    if overlong in ("drop", "raise"):
        raise DataError(f"{found}. Raise max_len, or set overlong='turns'.", reason=TOO_LONG, origin=example.origin)

    images = example.media.images if example.media else ()
    whole_turns = overlong == "turns" or any(image.start < max_len < image.stop for image in images)
    ends = tuple(int(end) for end in example.turn_ends if end <= max_len)
    length = max(ends, default=0) if whole_turns else max_len
    if not example.weights[1:length].any():
        what = "no whole answer" if whole_turns else "no trained token"
        other = ", or set overlong='truncate'" if overlong == "turns" and example.weights[1:max_len].any() else ""
        raise DataError(f"{found}, and {what} fits. Raise max_len{other}.", reason=TOO_LONG, origin=example.origin)

    kept = tuple(image for image in images if image.stop <= length)
    media = dataclasses.replace(example.media, images=kept) if example.media and kept else None
    tokens, weights = example.tokens[:length], example.weights[:length]
    return dataclasses.replace(example, tokens=tokens, weights=weights, turn_ends=ends, media=media)
