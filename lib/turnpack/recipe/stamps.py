"""Tells that a source is built without loading the model or the user's code, which takes far longer than all else.

`prepare` knows a stored corpus by the loaded tokenizer. A stamp knows it by the files that this is loaded from: it is a
file beside the corpus with signatures of those, and of the source's arguments and data. Where any of that cannot be
known, there is no stamp, and `prepare` decides.
"""

import contextlib
import functools
import importlib.metadata
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import tokenizers
import xxhash

from turnpack.chat.format import ChatFormat
from turnpack.corpus.preparation.reuse import RULES
from turnpack.decontamination.step import readers_of
from turnpack.options import ReadOptions
from turnpack.read.open_rows import open_rows
from turnpack.read.row_blocks import Reader
from turnpack.recipe.references import functions_in
from turnpack.recipe.sections import Arguments
from turnpack.signatures import declared
from turnpack.stores.file_signatures import content_digest

_NOT_OF_THE_EXAMPLES = ("data", "out", "storage_options", "workers")
_LOADERS = ("transformers", "tokenizers", "jinja2", "mistral-common", "pillow", "torchvision")  # decide what is loaded
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".h5", ".msgpack")
_LARGEST_READ = 2**28  # bytes, which is far more than any tokenizer takes
_CONFIG = "tokenizer_config.json"


def source_signature(source: Arguments, evaluations: str | None) -> str | None:
    """Changes whenever `prepare` would not reuse the source. `evaluations` is the `evaluations_signature`."""
    if evaluations is None or (functions_in(source) and source.get("version") is None):
        return None
    reading: dict[str, Any] = _reading(source) | {"group_by": source.get("group_by")}
    own = _signature(source, lambda: [open_rows(source.get("data"), **reading)])
    return own and _digest(RULES, own, [function.identity() for function in functions_in(source)], evaluations)


def evaluations_signature(sets: Sequence[Arguments]) -> str | None:
    """A maker of the user's has no `version` here, so only running it tells what it gives."""
    if any(map(functions_in, sets)):
        return None
    each = [_signature(one, functools.partial(readers_of, one.get("data"), **_reading(one))) for one in sets]
    return None if None in each else _digest(each)


def _signature(arguments: Arguments, readers: Callable[[], Iterable[Reader]]) -> str | None:
    data = arguments.get("data")
    is_written_out = isinstance(data, list) and all(isinstance(row, dict) for row in data)
    try:
        signatures = [repr(data)] if is_written_out else [reader.signature for reader in readers()]
    except (ValueError, TypeError):  # `prepare` meets the same fault, and has more to say of it
        return None
    others = {name: value for name, value in sorted(arguments.items()) if name not in _NOT_OF_THE_EXAMPLES}
    return None if None in signatures else _digest(signatures, others)


def _reading(arguments: Arguments) -> dict[str, Any]:
    return {name: arguments.get(name, option.default) for name, option in declared(ReadOptions).items()}


class Model:
    """The `chat` section, whose local paths are absolute, and what the model's files tell without loading it."""

    def __init__(self, section: Arguments) -> None:
        self._section = section
        self._chat: ChatFormat | None = None
        self._loaded_from: str | None = None

    def chat(self) -> ChatFormat:
        """Loads it once."""
        if self._chat is None:
            options, before = dict(self._section), self._signature(ask_hub=False)
            self._chat = ChatFormat.from_pretrained(options.pop("model"), **options)
            after = self._signature(ask_hub=False)
            is_fetched = not any(os.path.isabs(self._section.get(key) or "") for key in ("model", "template"))
            self._loaded_from = after if after == before or is_fetched else None  # or a file was edited meanwhile
        return self._chat

    def signature(self, *, ask_hub: bool) -> str | None:
        """Changes whenever `chat` may give another format; `None` if only loading it can tell."""
        return self._signature(ask_hub) if self._chat is None else self._loaded_from

    def decode(self, ids: Sequence[int], skip_special_tokens: Literal[False]) -> str:
        """As in `tokenizers`. The vocabulary and the decoder are read far sooner than all of it loads."""
        tokens, decoder = self._vocabulary if self._chat is None else ({}, None)
        if decoder is None or not tokens.keys() >= set(ids):  # transformers may add to the tokens of the file
            return self.chat().tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return decoder.decode([tokens[one] for one in ids])

    @functools.cached_property
    def _vocabulary(self) -> tuple[Mapping[int, str], Any]:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if folder := self._folder(ask_hub=False):
                return _tokens_and_decoder(folder / "tokenizer.json")
        return {}, None

    def _signature(self, ask_hub: bool) -> str | None:
        """A model's own code may come from anywhere, so with that there is none."""
        if self._section["trust_remote_code"] or (folder := self._folder(ask_hub)) is None:
            return None
        try:
            own = [file for file in folder.iterdir() if file.suffix not in _WEIGHTS and _is_small(file)]
            files = [*own, *folder.glob("additional_chat_templates/*"), self._section.get("template") or ""]
            contents = sorted((os.path.basename(file), content_digest(file)) for file in files if os.path.isfile(file))
        except OSError:
            return None
        return _digest(self._section, contents, list(map(_version, _LOADERS)), folder.name)

    def _folder(self, ask_hub: bool) -> Path | None:
        """Its own, or its snapshot in the Hub's cache. With `ask_hub`, that of the commit which loading would take."""
        name, revision = self._section["model"], self._section.get("revision")
        if os.path.isabs(name):
            return Path(name)
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        with contextlib.suppress(Exception):  # the client's errors differ between versions, and loading reports them
            if isinstance(path := try_to_load_from_cache(name, _CONFIG, revision=revision), str):
                return Path(hf_hub_download(name, _CONFIG, revision=revision) if ask_hub else path).parent
        return None


def _is_small(file: Path) -> bool:
    return file.is_file() and file.stat().st_size <= _LARGEST_READ


@functools.cache
def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


class _ModelPart(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerFile(msgspec.Struct):
    model: _ModelPart
    added_tokens: list[dict[str, Any]] = []
    decoder: Any = None


def _tokens_and_decoder(path: Path) -> tuple[dict[int, str], Any]:
    file = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile)
    if isinstance(vocab := file.model.vocab, dict):
        tokens = dict(zip(vocab.values(), vocab, strict=True))
    else:
        tokens = {number: token for number, (token, _) in enumerate(vocab)}
    tokens |= {token["id"]: token["content"] for token in file.added_tokens}
    only_decoder = {"decoder": file.decoder, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    return tokens, tokenizers.Tokenizer.from_buffer(msgspec.json.encode(only_decoder)).decoder


def _digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())
