"""fastokens, for the tokenizers and texts on which it can be held to the ids of `tokenizers`.

It gives no offsets. In a byte-level vocabulary each token stands for a known number of bytes, so they are a
running sum, provided that the tokens spell the text exactly. That is checked for every text.
"""

import json
import re
import unicodedata
from typing import Any

import fastokens
import numpy as np
from numpy.typing import NDArray

from turnpack.chat.tokenizer.batch import TextBatch, TokenBatch
from turnpack.values import Ints


def is_byte_level(spec: dict[str, Any]) -> bool:
    return any(step["type"] == "ByteLevel" for step in components(spec["pre_tokenizer"], "pretokenizers"))


class ByteLevelBackend:
    """Raises `ValueError`, saying why, for a tokenizer that it cannot stand in for."""

    def __init__(self, spec: dict[str, Any]) -> None:
        splitters = components(spec["pre_tokenizer"], "pretokenizers")
        normalizers = components(spec["normalizer"], "normalizers")
        byte_level = [step for step in splitters if step["type"] == "ByteLevel"]
        if spec["model"]["type"] != "BPE" or spec["model"].get("dropout") or len(byte_level) != 1:
            raise ValueError("it is no plain byte-level BPE")
        if byte_level[0]["add_prefix_space"] or any(step["type"] != "NFC" for step in normalizers):
            raise ValueError("it changes the text before it splits it")
        self._needs_nfc = bool(normalizers)
        self._tokenizer = fastokens.Tokenizer.from_json_str(json.dumps(spec | {"normalizer": None, "decoder": None}))

        vocabulary = spec["model"]["vocab"]
        sizes = {number: len(token) for token, number in vocabulary.items()}
        sizes |= {token["id"]: len(token["content"].encode()) for token in spec["added_tokens"]}
        self._sizes = np.zeros(max(sizes) + 1, np.int32)
        self._sizes[list(sizes)] = list(sizes.values())
        lacking = bytes(byte for byte, letter in _byte_letters().items() if letter not in vocabulary)
        self._lacking = re.compile(b"[" + re.escape(lacking) + b"]") if lacking else None

    def encode(self, batch: TextBatch) -> tuple[TokenBatch, NDArray[np.bool_]]:
        texts, borders, counts = batch.texts, batch.spans, batch.counts
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        exact = np.ones(len(texts), bool)
        borders, firsts = borders.copy(), np.cumsum(counts) - counts
        for index, text in enumerate(texts):
            if not text.isascii():
                own = borders[firsts[index] : firsts[index] + counts[index]]
                sizes[index] = _to_bytes(text, own.reshape(-1))
                exact[index] = not self._needs_nfc or unicodedata.is_normalized("NFC", text)
        try:
            ids, edges = self._tokenizer.encode_batch_flat(list(texts))
        except ValueError:  # a byte that the vocabulary lacks, which `tokenizers` passes over
            exact &= [self._lacking is not None and not self._lacking.search(text.encode()) for text in texts]
            ids, edges = self._tokenizer.encode_batch_flat(
                [t if ok else "" for t, ok in zip(texts, exact, strict=True)]
            )
        tokens, offsets = np.frombuffer(ids, "<i4"), np.frombuffer(edges, "<i8")
        at = np.zeros(len(tokens) + 1, np.int64)
        np.cumsum(self._sizes.take(tokens), out=at[1:])
        exact &= np.diff(at[offsets]) == sizes
        borders += np.repeat(at[offsets[:-1]], counts)[:, None]
        spans = np.stack([np.searchsorted(at, borders[:, 0], "right") - 1, np.searchsorted(at, borders[:, 1])], 1)
        return TokenBatch(tokens, offsets, spans - np.repeat(offsets[:-1], counts)[:, None]), exact


def _to_bytes(text: str, positions: Ints) -> int:
    """Turns positions in characters into positions in UTF-8, in place, and gives the text's size."""
    size = last = 0
    for position, index in sorted(zip(positions.tolist(), range(len(positions)), strict=True)):
        size += len(text[last:position].encode())
        positions[index], last = size, position
    return size + len(text[last:].encode())


def components(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """The steps of a tokenizer's normaliser or pre-tokenizer, which may be a nested sequence."""
    if component is None:
        return []
    return [step for inner in component[key] for step in components(inner, key)] if key in component else [component]


def _byte_letters() -> dict[int, str]:
    """The letter for each byte in a byte-level vocabulary: itself if it is visible, else the next from 256."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return {byte: chr(byte) for byte in range(256)} | {byte: chr(256 + n) for n, byte in enumerate(hidden)}
