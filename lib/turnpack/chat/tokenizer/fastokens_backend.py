"""The fastokens library, for byte-level vocabularies that split text in a way that gigatoken does not know."""

import re
import unicodedata
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from turnpack.chat.tokenizer.batch import TextBatch, TokenBatch
from turnpack.chat.tokenizer.byte_sizes import ByteSizes, byte_letters, require_byte_level
from turnpack.chat.tokenizer.description import Description


class FastokensBackend:
    """Raises `ValueError`, saying why, for a tokenizer that it cannot stand in for."""

    library = "fastokens"

    def __init__(self, description: Description, vocabulary: Mapping[str, int]) -> None:
        require_byte_level(description)
        import fastokens

        # It splits a long text by a pattern on a pool of threads, which a fork would wait for in vain.
        self.survives_fork = all(step["type"] != "Split" for step in description.pre_tokenizers)
        self._needs_nfc = bool(description.normalizers)
        self._tokenizer = fastokens.Tokenizer.from_json_str(description.to_json(normalizer=None, decoder=None))
        self._sizes = ByteSizes.of_byte_level(vocabulary, description.added)
        lacking = bytes(byte for byte, letter in enumerate(byte_letters()) if letter not in vocabulary)
        self._lacking = re.compile(b"[" + re.escape(lacking) + b"]") if lacking else None

    def encode(self, batch: TextBatch) -> tuple[TokenBatch, NDArray[np.bool_]]:
        try:
            ids, edges = self._tokenizer.encode_batch_flat(list(batch.texts))
        except ValueError:  # a byte that the vocabulary lacks, which `tokenizers` passes over
            texts = [text if self._lacking and not self._lacking.search(text.encode()) else "" for text in batch.texts]
            ids, edges = self._tokenizer.encode_batch_flat(texts)
        tokens, exact = self._sizes.locate(batch, np.frombuffer(ids, "<i4"), np.frombuffer(edges, "<i8"))
        for index in batch.non_ascii if self._needs_nfc else ():
            exact[index] &= unicodedata.is_normalized("NFC", batch.texts[index])
        return tokens, exact
