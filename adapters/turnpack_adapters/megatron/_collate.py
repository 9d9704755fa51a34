"""A collate function with the arguments and keys of Megatron-Bridge's `text_chat_collate_fn`."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import turnpack
from turnpack import Batch, DataError, Example, Origin
from turnpack.layout import IGNORED, running_positions
from turnpack.options import explain, require_choice, require_count
from turnpack_adapters.megatron._batch import to_megatron
from turnpack_adapters.megatron._trainer import setting

_TRAIN_ON: Mapping[str, Literal["assistant", "last", "all"]] = {
    "assistant": "assistant",
    "last_turn": "last",
    "full": "all",
}
_CHAT_COLUMNS = ("messages", "conversation", "conversations")
# What a user may set on a tokenizer between two batches. The last two decide whether a text gets a BOS.
_CHANGEABLE = (
    "chat_template",
    "added_tokens_decoder",
    "special_tokens_map",
    "add_bos_token",
    "backend_tokenizer.post_processor",
)
_FEW_ROWS = 5  # so many long rows say nothing of the data, even if they come first
_LARGE_SHARE = 0.2  # of the rows or of their trained tokens, as in `prepare`


def text_chat_collate_fn(
    examples: Sequence[Mapping[str, Any]],
    processor: Any,
    *,
    max_length: int | None = None,
    sequence_length: int | None = None,
    pad_to_max_length: bool = False,
    pad_to_multiple_of: int = 1,
    warn_on_all_masked: bool = True,
    loss_mode: Literal["assistant", "last_turn", "full"] = "assistant",
    ignore_index: int = IGNORED,
    enable_in_batch_packing: bool = False,
    in_batch_packing_pad_to_multiple_of: int = 1,
    tokenize_impl: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> dict[str, Any]:
    """Chat rows to one shifted micro-batch, as Bridge's function of this name, but with the examples of `prepare`.

    Args:
        examples: Rows in any shape that `Normalize` reads.
        processor: A tokenizer, a processor, Megatron's wrapper of one, or a `ChatFormat`.
        max_length: The most tokens in an example. A longer row is cut after the last whole answer that fits. One that
            loses much of the rows of all calls so far is refused, unless `overlong` is given.
        sequence_length: Another name for `max_length`.
        pad_to_max_length: Make a padded batch `max_length` wide, not as wide as its longest row.
        pad_to_multiple_of: Round the width of a padded batch up to a multiple of this.
        warn_on_all_masked: Warn of a row that is left with nothing to train.
        loss_mode: Every answer, those after the last user message, or all tokens.
        ignore_index: The label where `loss_mask` is 0.
        enable_in_batch_packing: Give one packed row (THD). Only that has room for a row of several examples.
        in_batch_packing_pad_to_multiple_of: Each packed example takes a multiple of this many slots.
        tokenize_impl: A model's own tokenizing, in place of the template. It gives `input_ids` and
            `assistant_mask`.
        kwargs: `history`, `overlong` and `ignore` are those of `prepare`. Others are passed over, as Bridge gives every
            collate function the options of its visual ones.
    """
    require_choice("loss_mode", loss_mode, _TRAIN_ON)
    require_count("pad_to_multiple_of", pad_to_multiple_of)
    if not examples:
        raise ValueError("There is nothing to collate. Give at least one example.")
    limit = sequence_length if max_length is None else max_length
    if limit is not None:
        require_count("max_length", limit, 2)

    chat, rows = _chat_format(processor), examples
    if tokenize_impl is not None:
        options = {"max_length": None, "warn_on_all_masked": False, "loss_mode": loss_mode}
        made = [tokenize_impl(row, processor, skipped_tokens=None, boundary_config=None, **options) for row in examples]
        rows = [
            {"input_ids": row.input_ids.tolist(), "assistant_masks": row.assistant_mask.int().tolist()} for row in made
        ]
    named: dict[str, Any] = {name: kwargs[name] for name in ("history", "ignore") if name in kwargs}
    if (overlong := kwargs.get("overlong")) == "raise":
        named |= {"max_len": limit, "overlong": overlong}
    kept = _examples_by_row(rows, chat, train_on="assistant" if tokenize_impl else _TRAIN_ON[loss_mode], **named)
    if limit is not None:
        way = overlong or ("turns" if loss_mode == "full" else "chunk")  # a chat that is all trained is no plain text
        kept = _limit(chat, limit, way).fitted(kept, accepts_loss=overlong is not None)
    if warn_on_all_masked and not all(kept):
        within = f" within max_length={limit}" if limit else ""
        warnings.warn(f"A row has nothing to train{within}, and is left out.", stacklevel=2)

    if enable_in_batch_packing:
        inputs = _packed([example for row in kept for example in row], chat.pad_id, in_batch_packing_pad_to_multiple_of)
    else:
        longest = max((len(example) for row in kept for example in row), default=1)
        width = longest + -longest % pad_to_multiple_of
        inputs = _padded(kept, chat.pad_id, limit if limit and (pad_to_max_length or limit < width) else width)
    return inputs | {
        "labels": inputs["labels"].masked_fill(inputs["loss_mask"] == 0, ignore_index),
        "metadata": [{name: cell for name, cell in row.items() if name not in _CHAT_COLUMNS} for row in examples],
        "token_count": [sum(map(len, row)) for row in kept],
    }


@dataclass
class _Limit:
    """One `max_length`, and what it has cost so far. A micro-batch is too small to tell a few long rows from many."""

    truncate: "turnpack.Truncate"
    rows: int = 0
    cut: int = 0
    dropped: int = 0
    trained: int = 0
    lost: int = 0

    def fitted(self, rows: Sequence[Sequence[Example]], accepts_loss: bool) -> list[list[Example]]:
        """What is kept of each row. A large loss is refused, as `prepare` would refuse it on all the rows so far."""
        kept = [[part for example in row for part in self._parts(example)] for row in rows]
        lossy = self.cut + self.dropped
        for before, after in zip(map(_trained, rows), map(_trained, kept), strict=True):
            self.rows += before > 0
            self.cut += 0 < after < before
            self.dropped += before > 0 and not after
            self.trained += before
            self.lost += before - after
        is_large = self.dropped > _LARGE_SHARE * self.rows or self.lost > _LARGE_SHARE * self.trained
        if is_large and not accepts_loss and self.cut + self.dropped > max(lossy, _FEW_ROWS):
            text = explain(
                "{max_length} loses {:.0%} of the trained tokens: of the {:,} rows so far, {:,} are dropped and {:,} "
                "cut. Raise it. To accept the loss, give {overlong:fix}, which keeps the whole answers that fit.",
                self.lost / self.trained,
                self.rows,
                self.dropped,
                self.cut,
                max_length=self.truncate.max_len,
                overlong="turns",
            )
            raise DataError(text, reason="too long")
        return kept

    def _parts(self, example: Example) -> Sequence[Example]:
        fitted = self.truncate(example)
        return [fitted] if isinstance(fitted, Example) else fitted or ()


@functools.lru_cache(4)
def _limit(chat: "turnpack.ChatFormat", limit: int, overlong: Any) -> _Limit:
    """`chat` is only there to be part of the key."""
    return _Limit(turnpack.Truncate(limit, overlong, on_error="skip"))


def _trained(examples: Sequence[Example]) -> int:
    return sum(int(np.count_nonzero(example.weights)) for example in examples)


def _chat_format(processor: Any) -> "turnpack.ChatFormat":
    if isinstance(processor, turnpack.ChatFormat):
        return processor
    tokenizer = _tokenizer_in(processor)
    changeable_parts = setting(processor, "chat_template"), *(setting(tokenizer, name) for name in _CHANGEABLE)
    return _remembered_format(processor, repr(changeable_parts))


@functools.lru_cache(4)
def _tokenizer_in(processor: Any) -> Any:
    return turnpack.ChatFormat(processor).tokenizer


@functools.lru_cache(4)
def _remembered_format(processor: Any, changeable_parts: str) -> "turnpack.ChatFormat":
    """`changeable_parts` is only there to be part of the key."""
    return turnpack.ChatFormat(processor)


def _examples_by_row(rows: Sequence[Any], chat: "turnpack.ChatFormat", **options: Any) -> list[list[Example]]:
    by_row: list[list[Example]] = [[] for _ in rows]
    try:
        corpus = turnpack.prepare(list(rows), chat, **options)
    except DataError as error:
        if error.reason != "no examples":
            raise
        return by_row
    for example in corpus:
        assert example.origin is not None
        if example.media:
            text = "The row has media, but this collate function is for text. Use ChatProvider or to_megatron."
            raise DataError(text, reason="image", origin=example.origin)
        if len(odd := example.weights[example.weights % 1 != 0]):
            text = (
                f"Bridge rounds a sum of weights down, and the row has {odd[0]:g}. Use whole numbers, or ChatProvider."
            )
            raise DataError(text, reason="bad weight", origin=example.origin)
        by_row[example.origin.row].append(example)
    return by_row


def _padded(rows: Sequence[Sequence[Example]], pad_id: int, width: int) -> dict[str, Any]:
    for number, row in enumerate(rows):
        if len(row) > 1:
            raise DataError(
                f"The row needs {len(row)} examples, as the template rewrites its history or it is a long text, but a "
                "padded batch has room for one. Set enable_in_batch_packing=True, or use ChatProvider.",
                reason="several examples",
                origin=Origin(number),
            )
    inputs = _converted(turnpack.collate(rows, seq_len=width, pad_id=pad_id), False)
    inputs["attention_mask"] = (~inputs.pop("padding_mask")).long()
    return inputs


def _packed(examples: Sequence[Example], pad_id: int, align: int) -> dict[str, Any]:
    inputs = _converted(turnpack.collate([examples], pad_id=pad_id, align=align), True)
    if align == 1:
        del inputs["padding_mask"]
    return inputs | {"attention_mask": None, "total_tokens": inputs["tokens"].numel()}


def _converted(batch: Batch, packed: bool) -> dict[str, Any]:
    positions = running_positions(batch["segment_ids"])
    return to_megatron(batch | {"position_ids": positions}, packed=packed, dialect="current")
