"""The formula of `Corpus.fingerprint`. Saved states and stored shards hold its results, so it is frozen."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from turnpack.chat.format import FormatInternals
from turnpack.fields import Extras, Preference
from turnpack.options import PrepareOptions
from turnpack.values import Ints, MediaItem, MediaSource


def of_prepared(checksums: Iterable[Any], chat: FormatInternals, options: PrepareOptions) -> str:
    """The defaults of `history` and `overlong` are hashed under the names that they had in the first release.

    An option that is not named here counts only through the examples that it gives.
    """
    flags = [chat.fold_system, chat.allow_special, chat.as_text, chat.generation_blocks, chat.date.isoformat()]
    model = [chat.encoder.vocabulary_digest, chat.template_sources, chat.template_kwargs, chat.tools, flags]
    history = "keep_reasoning" if options.history == "as_served" else options.history
    settings: list[Any] = [options.train_on, history, options.max_len, options.overlong or "turns"]
    if options.preferences or options.extras:
        settings += [bool(options.preferences), sorted(options.extras)]
    return of_examples(checksums, model, settings)


def of_examples(checksums: Iterable[Any], *settings: Any) -> str:
    """The checksums may come in any parts, so the result does not depend on how the examples are cut into shards."""
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    for part in checksums:
        digest.update(part.tobytes())
    return digest.hexdigest()


def of_choice(whole: str, chosen: Ints) -> str:
    return xxhash.xxh3_128_hexdigest(whole.encode() + chosen.astype("<i8").tobytes())


def of_mixture(parts: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(parts).encode())


def checksum(
    tokens: Any,
    weights: Any,
    media: Sequence[MediaItem],
    extras: Extras | None = None,
    preference: Preference | None = None,
) -> int:
    """That of one example."""
    value = xxhash.xxh3_64_intdigest(weights, xxhash.xxh3_64_intdigest(tokens))
    for item in media:
        value = xxhash.xxh3_64_intdigest(_media_key(item), value)
    for name, values in sorted(extras.items()) if extras else ():
        numbers = np.asarray(values, "<f8")  # the same whether a shard stores 1 as a whole number or as a float
        value = xxhash.xxh3_64_intdigest(f"{name} {numbers.shape}".encode() + numbers.tobytes(), value)
    if preference is not None:
        value = xxhash.xxh3_64_intdigest(b"%d %d %d" % preference, value)
    return value


def source_key(source: MediaSource) -> bytes:
    """A file counts by its name alone, so that the data may move."""
    if not isinstance(source, str | bytes):
        return xxhash.xxh3_64_digest(b"".join(map(source_key, source)))
    return xxhash.xxh3_64_digest(os.fsencode(os.path.basename(source)) if isinstance(source, str) else source)


def _media_key(item: MediaItem) -> bytes:
    """An image counts by its source, and a clip by its bytes and its chosen frames."""
    if item.kind == "image":
        return source_key(item.source)
    return json.dumps([item.kind, item.checksum, item.shape[:5]]).encode()
