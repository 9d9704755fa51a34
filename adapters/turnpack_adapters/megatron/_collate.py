"""A collate function with the arguments and keys of Megatron-Bridge's `text_chat_collate_fn`."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import turnpack
from turnpack.batching.collate import slots
from turnpack.batching.labels import IGNORED
from turnpack.batching.offsets import running_positions
from turnpack.chat.loading import adds_bos, unwrap
from turnpack.errors import DataError, RowError, require_choice, require_count
from turnpack.values import Batch, Example, Origin
from turnpack_adapters.megatron._batch import to_megatron

_TRAIN_ON: Mapping[str, Literal["assistant", "last", "all"]] = {
    "assistant": "assistant",
    "last_turn": "last",
    "full": "all",
}
_CHAT_COLUMNS = ("messages", "conversation", "conversations")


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
    """Chat rows to one shifted micro-batch, as Bridge's function of this name, but with turnpack's masks.

    Args:
        examples: Rows in any shape that `Normalize` reads.
        processor: A tokenizer, a processor, Megatron's wrapper of one, or a `ChatFormat`.
        max_length: Each row keeps at most its first so many tokens.
        sequence_length: Another name for `max_length`.
        pad_to_max_length: Make a padded batch `max_length` wide, not as wide as its longest row.
        pad_to_multiple_of: Round the width of a padded batch up to a multiple of this.
        warn_on_all_masked: Warn of a row that `max_length` leaves with nothing to train.
        loss_mode: Every answer, those after the last user message, or all tokens.
        ignore_index: The label where `loss_mask` is 0.
        enable_in_batch_packing: Give one packed row (THD).
        in_batch_packing_pad_to_multiple_of: Each packed example takes a multiple of this many slots.
        tokenize_impl: A model's own tokenizing, in place of the template. It gives `input_ids` and
            `assistant_mask`.
        kwargs: Ignored: Bridge passes every collate function the options of its visual ones.
    """
    require_choice("loss_mode", loss_mode, _TRAIN_ON)
    require_count("pad_to_multiple_of", pad_to_multiple_of)
    if not examples:
        raise ValueError("There is nothing to collate. Give at least one example.")
    limit = sequence_length if max_length is None else max_length
    if limit is not None:
        require_count("max_length", limit)

    chat = _chat_format(processor)
    if tokenize_impl is None:
        whole = [_encoded(row, number, chat, loss_mode) for number, row in enumerate(examples)]
    else:
        options = {"max_length": limit, "warn_on_all_masked": False, "loss_mode": loss_mode}
        made = [tokenize_impl(row, processor, skipped_tokens=None, boundary_config=None, **options) for row in examples]
        whole = [Example(row.input_ids, row.assistant_mask) for row in made]
    kept = [Example(example.tokens[:limit], example.weights[:limit]) for example in whole]
    if warn_on_all_masked and not all(example.weights[1:].any() for example in kept):
        warnings.warn(f"A row has nothing to train within max_length={limit}. Raise it.", stacklevel=2)

    if enable_in_batch_packing:
        inputs = _packed(kept, chat.pad_id, in_batch_packing_pad_to_multiple_of)
    else:
        width = slots(max(map(len, kept)), pad_to_multiple_of)
        inputs = _padded(kept, chat.pad_id, limit if limit and (pad_to_max_length or limit < width) else width)
    return inputs | {
        "labels": inputs["labels"].masked_fill(inputs["loss_mask"] == 0, ignore_index),
        "metadata": [{name: cell for name, cell in row.items() if name not in _CHAT_COLUMNS} for row in examples],
        "token_count": [len(example) for example in kept],
    }


def _chat_format(processor: Any) -> "turnpack.ChatFormat":
    if isinstance(processor, turnpack.ChatFormat):
        return processor
    return _remembered_format(processor, _changeable_parts(processor))


def _changeable_parts(given: Any) -> str:
    """What a user may set between two batches: the templates, the added tokens and the roles of special ones."""
    processor, tokenizer = unwrap(given)
    templates = getattr(processor, "chat_template", None), tokenizer.chat_template
    return repr((templates, tokenizer.added_tokens_decoder, tokenizer.special_tokens_map, adds_bos(tokenizer)))


@functools.lru_cache(4)
def _remembered_format(processor: Any, changeable_parts: str) -> "turnpack.ChatFormat":
    """`changeable_parts` is only there to be part of the key."""
    return turnpack.ChatFormat(processor)


def _encoded(row: Mapping[str, Any], number: int, chat: "turnpack.ChatFormat", loss_mode: str) -> Example:
    try:
        example = turnpack.encode(row, chat, train_on=_TRAIN_ON[loss_mode])
    except RowError as error:
        raise error.at(Origin(number)) from None
    if example.media:
        text = "The row has media, but this collate function is for text. Use ChatProvider or to_megatron."
        raise DataError(text, reason="image", origin=Origin(number))
    return example


def _padded(examples: Sequence[Example], pad_id: int, width: int) -> dict[str, Any]:
    inputs = _converted(turnpack.collate([[example] for example in examples], seq_len=width, pad_id=pad_id), False)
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
