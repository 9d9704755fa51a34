"""Chat data to training batches: exact loss masks, packing and a seeded order."""

import importlib
from typing import TYPE_CHECKING

from turnpack.batching.bin_packing import alignment, plan_packs
from turnpack.batching.collate import collate
from turnpack.errors import DataError, TemplateError
from turnpack.layout.rows import micro_batches, stack_rows
from turnpack.values import Batch, Conversation, Example, Examples, Message, Origin

# These bring in Grain (which imports jax), pyarrow or jinja2, so they load when first used.
_HOMES = {
    "batching.dataset": ("Batches", "batches"),
    "batching.pack": ("pack",),
    "chat.format": ("ChatFormat",),
    "tokens.truncate": ("Truncate",),
    "tokens.mask": ("Mask",),
    "chat.tokenize": ("Tokenize",),
    "chat.render": ("Render",),
    "chat.transforms": ("chain", "encode"),
    "corpus.deduplicate": ("deduplicate",),
    "corpus.mix": ("mix",),
    "corpus.split": ("split",),
    "corpus.corpus": ("Corpus",),
    "corpus.preparation.prepare": ("prepare",),
    "recipe.recipe": ("Recipe",),
    "decontamination.step": ("Decontaminate",),
    "formats.normalize": ("Normalize",),
    "read.source": ("source",),
    "rollout.export": ("response_template",),
    "rollout.rollout": ("Rollout",),
}

if TYPE_CHECKING:
    from turnpack.batching.dataset import Batches, batches
    from turnpack.batching.pack import pack
    from turnpack.chat.format import ChatFormat
    from turnpack.chat.render import Render
    from turnpack.chat.tokenize import Tokenize
    from turnpack.chat.transforms import chain, encode
    from turnpack.corpus.corpus import Corpus
    from turnpack.corpus.deduplicate import deduplicate
    from turnpack.corpus.mix import mix
    from turnpack.corpus.preparation.prepare import prepare
    from turnpack.corpus.split import split
    from turnpack.decontamination.step import Decontaminate
    from turnpack.formats.normalize import Normalize
    from turnpack.read.source import source
    from turnpack.recipe.recipe import Recipe
    from turnpack.rollout.export import response_template
    from turnpack.rollout.rollout import Rollout
    from turnpack.tokens.mask import Mask
    from turnpack.tokens.truncate import Truncate
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"turnpack.{home}"), name))
        raise AttributeError(f"module 'turnpack' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Batch",
    "Batches",
    "ChatFormat",
    "Conversation",
    "Corpus",
    "DataError",
    "Decontaminate",
    "Example",
    "Examples",
    "Mask",
    "Message",
    "Normalize",
    "Origin",
    "Recipe",
    "Render",
    "Rollout",
    "TemplateError",
    "Tokenize",
    "Truncate",
    "alignment",
    "batches",
    "chain",
    "collate",
    "deduplicate",
    "encode",
    "micro_batches",
    "mix",
    "pack",
    "plan_packs",
    "prepare",
    "response_template",
    "source",
    "split",
    "stack_rows",
]
