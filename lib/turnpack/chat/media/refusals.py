"""The errors for a processor that cannot be used. Each names it."""

import importlib.metadata
from typing import Any

from turnpack.errors import DataError, TemplateError
from turnpack.values import MediaKind


def cannot_serve(processor: Any, kind: MediaKind, why: str) -> TemplateError:
    text = f"{type(processor).__name__} cannot be used for {kind}: {why}"
    return TemplateError(text, reason=f"{kind} without a processor")


def no_processor(kind: MediaKind, processor: Any = None) -> DataError:
    """For a ChatFormat that has only a tokenizer, or a processor for other kinds."""
    holder = "this ChatFormat has no processor" if processor is None else f"{type(processor).__name__} has no token"
    found, plural = ("an image", "images") if kind == "image" else (kind, kind)
    return DataError(
        f"The row has {found}, but {holder} for {plural}. Use a model that takes {plural}, with the `{plural}` extra, "
        "transformers>=5.15, and torchvision if its processor needs that.",
        reason=f"{kind} without a processor",
    )


def no_offsets(processor: Any, kind: MediaKind) -> TemplateError:
    text = (
        f"{type(processor).__name__} of transformers {importlib.metadata.version('transformers')} does not say what "
        f"it puts in the {kind}'s place, so the answers cannot be found for certain. Media need transformers>=5.15, "
        "and a processor that supports return_text_replacement_offsets."
    )
    return TemplateError(text, reason="answers not found")
