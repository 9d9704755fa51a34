"""An Example as text for a terminal, with what is trained between brackets and in colour."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import click
import numpy as np

from turnpack.values import Example

OPEN, CLOSE = "⟦", "⟧"
LEGEND = f"{OPEN}trained{CLOSE}, not trained, ↵ line break"
_UNSAFE = re.compile(rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff{OPEN}{CLOSE}]")
_HEAD, _TAIL, _LINES = 200, 300, 4  # what a folded stretch keeps: more of its end, which the answer follows


def harmless(text: str) -> str:
    """Users' text cannot steer the terminal, or pass for our brackets."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


class Stretch(NamedTuple):
    """Neighbouring tokens of one weight, as text. A `remark` is our own words, about what is not shown."""

    text: str
    weight: float = 0.0
    remark: bool = False


def title(example: Example) -> str:
    """Where the example came from, its size, and what it carries beside tokens."""
    parts = [f"{len(example):,} tokens", f"{np.count_nonzero(example.weights):,} trained"]
    if preference := example.preference:
        names = ("rejected", "chosen") if preference.size > 1 else ("undesirable", "desirable")
        parts.append(names[bool(preference.preferred)])
    for name, values in example.extras.items():
        parts.append(f"{name} {list(values.shape)}" if values.ndim else f"{name} {values.item():g}")
    return harmless(f"{example.origin}: {', '.join(parts)}")


def stretches(example: Example, tokenizer: Any, *, fold: bool) -> Iterator[Stretch]:
    """With `fold`, the middle of a long untrained stretch is left out. Trained text is always whole."""
    for weight, text in _stretches(example, tokenizer):
        head = "\n".join(text[:_HEAD].split("\n")[:_LINES])
        tail = "\n".join(text[-_TAIL:].split("\n")[-2 * _LINES :])
        middle = text[len(head) : len(text) - len(tail)]
        if fold and not weight and (len(middle) > _HEAD or middle.count("\n") > 2 * _LINES):
            yield from (Stretch(head), Stretch(f"{len(middle):,} characters folded", remark=True), Stretch(tail))
        else:
            yield Stretch(text, weight)


def marked(example: Example, tokenizer: Any, *, fold: bool = False, brief: int | None = None) -> str:
    """With `brief`, on one line, and with no more than that many characters of each untrained stretch."""
    pieces = []
    for text, weight, remark in stretches(example, tokenizer, fold=fold):
        if brief and not weight and len(text) > brief:
            text = "…" + text[-brief:]
        text = harmless(text).replace("\n", "↵" if brief else "↵\n")
        if weight:
            scale = "" if weight == 1 else f"×{weight:g}"
            pieces.append(click.style(f"{OPEN}{text}{CLOSE}{scale}", fg="green", bold=True))
        elif remark:
            pieces.append(click.style(f"[… {text}; --full shows them …]", fg="yellow"))
        else:
            pieces.append(click.style(text, dim=True))
    return "".join(pieces)


def _stretches(example: Example, tokenizer: Any) -> Iterator[tuple[float, str]]:
    kinds: list[Any] = example.weights.tolist()
    for item in example.media.items if example.media else ():
        kinds[item.start : item.stop] = [item] * (item.stop - item.start)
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
            yield 0.0, f"[{kind.kind}: {stop - start} tokens{'' if kind.kind == 'image' else f', {kind.shape}'}]"
        start = stop
