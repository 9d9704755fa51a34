"""What both providers do: from the user's data to a run of train, validation and test batches."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, get_args

import turnpack
from turnpack.batching.labels import require_supervised
from turnpack.batching.plan.packs import require_geometry
from turnpack.batching.schedule import DENSE_COST, Packing, require_dense_cost
from turnpack.errors import DataError, require_choice
from turnpack.recipe.recipe import held_out_of
from turnpack_adapters.megatron._recipe import as_recipe, other_settings, shared_settings

if TYPE_CHECKING:
    from turnpack import Batches, Corpus

NAMES = ("train", "validation", "test")


@dataclass
class Splits:
    """The settings that both providers share; `ChatProvider` describes them. Bridge's are not frozen either."""

    data: Any
    _: KW_ONLY
    seq_len: int = 0  # the recipe's
    packing: Packing = "offline"
    model: str | None = None
    validation: Any = 0.0
    test: Any = 0.0
    seed: int = 0
    align: int | None = None
    sequence_parallel: bool = True
    max_segments: int | None = None
    dense_cost: float = DENSE_COST
    chat_options: dict[str, Any] = field(default_factory=dict)
    prepare_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if recipe := as_recipe(self.data):
            vars(self).update(shared_settings(recipe, self))
        if not self.seq_len:
            raise ValueError("The provider has no seq_len. Give it the model's seq_length, here or in a recipe.")
        require_choice("packing", self.packing, get_args(Packing))
        require_geometry(self.seq_len, 1 if self.align is None else self.align, self.max_segments)
        require_dense_cost(self.dense_cost)


def is_packed(splits: Splits) -> bool:
    """Whether a sample is a pack that is planned ahead."""
    return splits.packing in ("offline", "balanced")


def chosen_align(splits: Splits, needed: int) -> int:
    if splits.align is not None and splits.align % needed:
        raise ValueError(f"align={splits.align}, but these parallel sizes need a multiple of {needed}.")
    return splits.align or needed


def corpora(splits: Splits, counts: Sequence[int | None], tokenizer: Callable[[], Any]) -> "list[Corpus | None]":
    """A corpus for each split that has data, and of which samples are asked for.

    `tokenizer` gives the trainer's, and is called only if that is needed.
    """
    if recipe := as_recipe(splits.data):
        return _of_recipe(recipe, counts)
    parts = dict(zip(NAMES, (splits.data, splits.validation, splits.test), strict=True))
    shares = {name: part or 0.0 for name, part in parts.items() if name != "train" and _is_share(part)}
    whole = _prepared(splits, "train", splits.data, tokenizer)
    arguments: dict[str, Any] = {"validation": 0.0, **shares}
    held_out = turnpack.split(whole, **arguments, seed=splits.seed) if any(shares.values()) else None

    def corpus(name: str) -> "Corpus | None":
        if name != "train" and name not in shares:
            return _prepared(splits, name, parts[name], tokenizer)
        if shares.get(name) == 0:
            return None
        return _filled(getattr(held_out, name) if held_out else whole, name, len(whole))

    return [None if count == 0 else corpus(name) for name, count in zip(NAMES, counts, strict=True)]


def run(splits: Splits, corpus: "Corpus", samples: int | None, align: int, **options: Any) -> "Batches":
    """`corpus`, repeated to `samples` or else once. The order does not depend on the batch sizes in `options`."""
    require_supervised(corpus, "Megatron's language-model loss")
    shared = {name: getattr(splits, name) for name in ("seq_len", "seed", "max_segments", "dense_cost")}
    shared["packing"] = "offline" if is_packed(splits) else splits.packing  # only training is worth balancing
    if recipe := as_recipe(splits.data):
        shared |= other_settings(recipe)
    return turnpack.batches(corpus, samples=samples, align=align, **shared | options)


def balanced_run(
    splits: Splits,
    corpus: "Corpus",
    samples: int | None,
    align: int,
    size: int | None,
    rows: int,
    rank: int,
    ranks: int,
) -> "Batches":
    """Balanced steps of `size` samples, served as Megatron deals them: `rows` to each rank in turn."""
    from turnpack.batching.dataset import in_micro_batches

    size = size or rows * ranks
    place = {"global_batch_size": size, "micro_batch_size": rows, "rank": rank, "world_size": ranks}
    whole_steps = samples and samples + -samples % size
    return in_micro_batches(run(splits, corpus, whole_steps, align, packing="balanced", **place), rows)


def has_validation(splits: Splits) -> bool:
    recipe = as_recipe(splits.data)
    return "validation" in held_out_of(recipe) if recipe else splits.validation not in (None, 0)


def _of_recipe(recipe: turnpack.Recipe, counts: Sequence[int | None]) -> "list[Corpus | None]":
    parts, filled = recipe.build(), ("train", *held_out_of(recipe))
    return [
        _filled(part, name, sum(map(len, parts))) if count != 0 and name in filled else None
        for name, part, count in zip(NAMES, parts, counts, strict=True)
    ]


def _filled(part: "Corpus", name: str, total: int) -> "Corpus":
    if not len(part):
        text = f"None of the {total} examples fell into the {name} split. Give it a larger share."
        raise DataError(text, reason="no examples")
    return part


def _is_share(part: Any) -> bool:
    return part is None or isinstance(part, int | float)


def _prepared(splits: Splits, name: str, data: Any, tokenizer: Callable[[], Any]) -> "Corpus":
    if isinstance(data, turnpack.Corpus):
        return data
    options = {"data": data, "max_len": splits.seq_len, **splits.prepare_options}
    if options.get("out") is not None:
        options["out"] = os.path.join(options["out"], name)
    if name != "train":
        options.pop("split", None)  # or the training split would be evaluated on
        if isinstance(data, Mapping):
            options |= {"data": splits.data, **data}
    return turnpack.prepare(chat=_chat_format(splits, tokenizer), **options)


def _chat_format(splits: Splits, tokenizer: Callable[[], Any]) -> "turnpack.ChatFormat":
    if splits.model is not None:
        return turnpack.ChatFormat.from_pretrained(splits.model, **splits.chat_options)
    if (found := tokenizer()) is None:
        raise ValueError("The trainer has no tokenizer. Name one with model=, or give a Corpus as the data.")
    return turnpack.ChatFormat(found, **splits.chat_options)
