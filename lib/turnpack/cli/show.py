"""An Example as text for a terminal, with what is trained between brackets and in colour."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import click

from turnpack.values import Example

OPEN, CLOSE = "⟦", "⟧"
LEGEND = f"{OPEN}trained{CLOSE}, not trained, ↵ line break"
_UNSAFE = re.compile(rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069{OPEN}{CLOSE}]")


def harmless(text: str) -> str:
    """Users' text cannot steer the terminal, or pass for our brackets."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def marked(example: Example, tokenizer: Any, *, brief: int | None = None) -> str:
    """With `brief`, on one line, and with no more than that many characters of each untrained stretch."""
    pieces = []
    for weight, text in _stretches(example, tokenizer):
        if brief and not weight and len(text) > brief:
            text = "…" + text[-brief:]
        text = harmless(text).replace("\n", "↵" if brief else "↵\n")
        if weight:
            scale = "" if weight == 1 else f"×{weight:g}"
            pieces.append(click.style(f"{OPEN}{text}{CLOSE}{scale}", fg="green", bold=True))
        else:
            pieces.append(click.style(text, dim=True))
    return "".join(pieces)


def _stretches(example: Example, tokenizer: Any) -> Iterator[tuple[float, str]]:
    images = example.media.images if example.media else ()
    kinds: list[Any] = example.weights.tolist()
    for image in images:
        kinds[image.start : image.stop] = [image] * (image.stop - image.start)
    ids, start = example.tokens.tolist(), 0
    for kind, run in itertools.groupby(kinds):
        stop = start + len(list(run))
        if isinstance(kind, float):
            # Some decoders drop the space that a text begins with, so each stretch follows the token before it.
            lead = max(start - 1, 0)
            before, text = (
                tokenizer.decode(ids[lead:end], clean_up_tokenization_spaces=False) for end in (start, stop)
            )
            yield kind, text.removeprefix(before)
        else:
            yield 0.0, f"[image: {stop - start} tokens]"
        start = stop
