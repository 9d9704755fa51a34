"""What both providers do: from their options and the user's data to runs of train, validation and test batches.

A recipe may be the data. It then gives some of the options, and the trainer keeps its own batch sizes and run length.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import turnpack
from turnpack import Batches, Corpus, DataError, Recipe
from turnpack.layout import require_supervised
from turnpack.options import BatchOptions, Packing, ignored_names

NAMES = ("train", "validation", "test")
_EARLIER_OPTIONS: dict[str, Any] = {"history": "keep_reasoning", "overlong": "turns"}

_SHARED = ("seq_len", "packing", "seed", "align", "max_segments", "dense_cost")
_OF_THE_RECIPE = {
    "model": "chat",
    "chat_options": "chat",
    "prepare_options": "prepare",
    "validation": "split",
    "test": "split",
    "by": "split",
}
_OF_THE_TRAINER = (
    "global_batch_size",
    "micro_batch_size",
    "epochs",
    "steps",
    "samples",
    "drop_remainder",
    "pad_to_longest",
)
_log = logging.getLogger("turnpack")


@dataclass
class ProviderOptions:
    """The settings that both providers share; `ChatProvider` describes them. Bridge's are not frozen either."""

    data: Any
    _: KW_ONLY
    seq_len: int = 0  # the recipe's
    packing: Packing | None = None
    model: str | None = None
    validation: Any = 0.0
    test: Any = 0.0
    by: str | None = None
    ignore: Any = None
    seed: int = BatchOptions.seed
    align: int | None = None
    sequence_parallel: bool = True
    max_segments: int | None = BatchOptions.max_segments
    dense_cost: float = BatchOptions.dense_cost
    chat_options: dict[str, Any] = field(default_factory=dict)
    prepare_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Checks the settings, and takes those that a recipe gives."""
        self.chat_options, self.prepare_options = dict(self.chat_options or {}), dict(self.prepare_options or {})
        if recipe := as_recipe(self.data):
            for name, value in _shared_settings(recipe, self).items():
                setattr(self, name, value)
        if not self.seq_len:
            raise ValueError("The provider has no seq_len. Give it the model's seq_length, here or in a recipe.")
        BatchOptions(global_batch_size=1, **_batch_options(self))  # which checks them before any data is prepared


def _batch_options(provider: ProviderOptions) -> dict[str, Any]:
    """Those of the provider's settings that are options of `batches`."""
    given = {name: getattr(provider, name) for name in _SHARED}
    return {name: value for name, value in given.items() if value is not None}


def packing_of(provider: ProviderOptions) -> Packing:
    """The field stays `None` by default, as a checkpoint of an earlier release needs a packing to be named."""
    return "balanced" if provider.packing is None else provider.packing


def is_packed(provider: ProviderOptions) -> bool:
    """Whether a sample is a pack that is planned ahead."""
    return packing_of(provider) in ("offline", "balanced")


def chosen_align(provider: ProviderOptions, needed: int) -> int:
    if provider.align is not None and provider.align % needed:
        raise ValueError(f"align={provider.align}, but these parallel sizes need a multiple of {needed}.")
    return provider.align or needed


def corpora(provider: ProviderOptions, counts: Sequence[int | None], tokenizer: Any) -> list[Corpus | None]:
    """A corpus for each split that has data, and of which samples are asked for.

    `tokenizer` is the trainer's, if it has one.
    """
    recipe = as_recipe(provider.data)
    parts = _of_recipe(recipe, counts) if recipe else _of_data(provider, counts, tokenizer)
    for part in filter(None, parts):
        with contextlib.suppress(TypeError):  # a tokenizer that is not of transformers cannot be compared
            part.check_vocabulary(tokenizer, "The trainer's tokenizer")
    return parts


def run(provider: ProviderOptions, corpus: Corpus, samples: int | None, align: int, **options: Any) -> Batches:
    """`corpus`, repeated to `samples` or else once. The order does not depend on the batch sizes in `options`."""
    require_supervised(corpus, "Megatron's language-model loss", ignored_names(provider.ignore))
    shared: dict[str, Any] = _batch_options(provider) | {"align": align, "samples": samples}
    shared["packing"] = "offline" if is_packed(provider) else provider.packing  # only training is worth balancing
    if recipe := as_recipe(provider.data):
        shared |= _other_settings(recipe)
    return turnpack.batches(corpus, **shared | options)


def balanced_run(
    provider: ProviderOptions,
    corpus: Corpus,
    samples: int | None,
    align: int,
    size: int,
    rows: int,
    rank: int,
    ranks: int,
) -> Batches:
    """Balanced steps of `size` samples, served as Megatron deals them: `rows` to each rank in turn."""
    shard = {"global_batch_size": size, "micro_batch_size": rows, "rank": rank, "world_size": ranks}
    whole_steps = samples and samples + -samples % size
    return run(provider, corpus, whole_steps, align, packing="balanced", **shard).in_micro_batches(rows)


def has_validation(provider: ProviderOptions) -> bool:
    recipe = as_recipe(provider.data)
    return "validation" in _held_out(recipe) if recipe else provider.validation not in (None, 0)


def earlier_defaults(provider: ProviderOptions, corpus: Corpus, tokenizer: Any) -> list[str]:
    """The arguments that must be named for the training data to be what releases with other defaults made it."""
    recipe, lacking = as_recipe(provider.data), []
    if provider.packing is None:
        lacking.append('packing="offline"')
    if recipe is None:
        if corpus.has_default_split:
            lacking.append('by="row"' + " (to split)" * (corpus is provider.data))
        calls = [] if isinstance(provider.data, Corpus) else [_options(provider, "train", provider.data, tokenizer)]
    else:
        if _held_out(recipe) and recipe.splitting["by"] is None:
            lacking.append('by="row" (in the recipe\'s `split`)')
        calls = list(map(recipe.loaded_source, recipe.sources))
    if not all(map(_has_earlier_examples, calls)):
        lacking.append(f"{_EARLIER_OPTIONS} (in {'each source of the recipe' if recipe else 'prepare_options'})")
    if "empty answer" in corpus.report.dropped:
        lacking.append("a corpus that the earlier release has prepared and saved (it kept rows with an empty answer)")
    return lacking


def _has_earlier_examples(options: dict[str, Any]) -> bool:
    """`prepare` itself refuses to change the examples in a folder of an earlier release."""
    if options.get("out") or options.keys() >= _EARLIER_OPTIONS.keys() or isinstance(options["data"], Iterator):
        return True
    return turnpack.prepare(**options).fingerprint == turnpack.prepare(**_EARLIER_OPTIONS | options).fingerprint


def _of_data(provider: ProviderOptions, counts: Sequence[int | None], tokenizer: Any) -> list[Corpus | None]:
    parts = dict(zip(NAMES, (provider.data, provider.validation, provider.test), strict=True))
    shares = {name: part or 0.0 for name, part in parts.items() if name != "train" and _is_share(part)}
    whole = _prepared(provider, "train", provider.data, tokenizer)
    arguments: dict[str, Any] = {"validation": 0.0, "by": provider.by, **shares}
    held_out = turnpack.split(whole, **arguments, seed=provider.seed) if any(shares.values()) else None

    def corpus(name: str) -> Corpus | None:
        if name != "train" and name not in shares:
            return _prepared(provider, name, parts[name], tokenizer)
        if shares.get(name) == 0:
            return None
        return _filled(getattr(held_out, name) if held_out else whole, name, len(whole))

    return [None if count == 0 else corpus(name) for name, count in zip(NAMES, counts, strict=True)]


def _of_recipe(recipe: turnpack.Recipe, counts: Sequence[int | None]) -> list[Corpus | None]:
    parts, filled = recipe.build(), ("train", *_held_out(recipe))
    return [
        _filled(part, name, sum(map(len, parts))) if count != 0 and name in filled else None
        for name, part, count in zip(NAMES, parts, counts, strict=True)
    ]


def _held_out(recipe: Recipe) -> list[str]:
    return [name for name in NAMES[1:] if recipe.splitting.get(name)]


def _filled(part: Corpus, name: str, total: int) -> Corpus:
    if not len(part):
        text = f"None of the {total} examples fell into the {name} split. Give it a larger share."
        raise DataError(text, reason="no examples")
    return part


def _is_share(part: Any) -> bool:
    return part is None or isinstance(part, int | float)


def _prepared(provider: ProviderOptions, name: str, data: Any, tokenizer: Any) -> Corpus:
    if isinstance(data, Corpus):
        return data
    options = _options(provider, name, data, tokenizer)
    try:
        return turnpack.prepare(**options)
    except DataError as error:
        error.add_note(f"This came from the provider's {name} data. Arguments of prepare go into its prepare_options.")
        raise


def _options(provider: ProviderOptions, name: str, data: Any, tokenizer: Any) -> dict[str, Any]:
    """The arguments of `prepare` for one split."""
    options = {"data": data, "chat": _chat_format(provider, tokenizer), "max_len": provider.seq_len}
    options |= provider.prepare_options
    if options.get("out") is not None:
        options["out"] = os.path.join(options["out"], name)
    if name != "train":
        options.pop("split", None)  # or the training split would be evaluated on
        if isinstance(data, Mapping):
            options |= {"data": provider.data, **data}
    return options | {"ignore": ignored_names(options.get("ignore")) + ignored_names(provider.ignore)}


def _chat_format(provider: ProviderOptions, tokenizer: Any) -> turnpack.ChatFormat:
    if provider.model is not None:
        return turnpack.ChatFormat.from_pretrained(provider.model, **provider.chat_options)
    if tokenizer is None:
        raise ValueError("The trainer has no tokenizer. Name one with model=, or give a Corpus as the data.")
    return turnpack.ChatFormat(tokenizer, **provider.chat_options)


def as_recipe(data: Any) -> Recipe | None:
    """The Recipe that `data` is or names, if it does."""
    return data if isinstance(data, Recipe) else Recipe.from_file(data) if Recipe.is_recipe_file(data) else None


def _shared_settings(recipe: Recipe, provider: ProviderOptions) -> dict[str, Any]:
    """The recipe's values for the provider's own arguments. One that the provider sets otherwise is refused."""
    for name, section in _OF_THE_RECIPE.items():
        if getattr(provider, name) not in (None, 0, {}):
            raise ValueError(f"{name}= cannot be given with {recipe}. Put it into the recipe's `{section}` section.")
    if recipe.batching.get("share_prefixes"):
        raise ValueError(f"{recipe} shares prefixes, which Megatron's attention cannot. Take out share_prefixes.")
    defaults = {field.name: field.default for field in dataclasses.fields(ProviderOptions)}
    settings = {name: value for name, value in recipe.batching.items() if name in _SHARED}
    for name, value in settings.items():
        if (own := getattr(provider, name)) not in (value, defaults[name], None):
            raise ValueError(f"The provider has {name}={own!r}, but {recipe} has {value!r}. Make them equal.")
    return settings


def _other_settings(recipe: Recipe) -> dict[str, Any]:
    """The recipe's arguments of `batches` that neither the provider nor the trainer has, such as `shuffle`."""
    return {name: value for name, value in recipe.batching.items() if name not in (*_SHARED, *_OF_THE_TRAINER)}


def compare_step_size(recipe: Recipe | None, trainers: int | None) -> None:
    """The trainer's size holds, so the run is right. But the recipe's own steps then hold other samples."""
    if recipe and trainers and (own := recipe.batching.get("global_batch_size", trainers)) != trainers:
        _log.warning(
            "%s has global_batch_size=%d, but the trainer takes %d samples a step, so their steps hold other "
            "examples. Make them equal, and `turnpack inspect` shows the steps that were trained.",
            *(recipe, own, trainers),
        )
