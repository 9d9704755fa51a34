"""For unigram vocabularies, which the fast libraries lack: `tokenizers` encodes each distinct word only once.

That is exact where no token, normaliser or splitter can reach across the space between two words. The
tokenizer's description is checked for that.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from turnpack.chat.tokenizer.batch import TextBatch, TokenBatch
from turnpack.chat.tokenizer.description import Description

_CUT = re.compile(r"(?= [A-Za-z0-9])(?<=[A-Za-z0-9,.])")
_ACROSS = re.compile(r"[A-Za-z0-9,.][ ▁]")
_NOT_FIRST = re.compile(r" [A-Za-z0-9]")
_INNER = re.compile(r" [A-Za-z0-9].*(?<=[A-Za-z0-9,.])", re.DOTALL)
_BEFORE = "a"  # stands before a word, as the start of a text is treated differently
_LOCAL = {"NFC", "NFKC", "Precompiled", "Prepend", "Strip", "Metaspace", "WhitespaceSplit"}
_SPACE_PATTERNS = [{"String": " "}, {"Regex": " {2,}"}]
_MOST_WORDS, _LONGEST_MEAN, _IN_A_LINE = 2**18, 32, 128


class WordCacheBackend:
    """Raises `ValueError`, saying why, for a tokenizer whose words may depend on each other."""

    library = "tokenizers"
    survives_fork = True

    def __init__(self, description: Description, vocabulary: Mapping[str, int]) -> None:
        _require_independent_words(description, vocabulary)
        self._tokenizer = description.to_tokenizer()
        self._known: dict[str, bytes] = {}  # for each token of a word, its id, start and stop as int32

    def encode(self, batch: TextBatch) -> tuple[TokenBatch, NDArray[np.bool_]]:
        texts, borders, counts = batch.texts, batch.spans, batch.counts
        split = [_CUT.split(text) for text in texts]
        exact = np.fromiter(map(_is_suitable, texts, split), bool, len(texts))
        split = [own if usable else [] for own, usable in zip(split, exact, strict=True)]
        words = list(itertools.chain.from_iterable(split))
        encoded = list(map(self._learnt(words).__getitem__, words))

        table = np.frombuffer(b"".join(encoded), np.int32).reshape(-1, 3)
        sizes = np.fromiter(map(len, encoded), np.int64, len(words)) // table.strides[0]
        word_starts = np.append(0, np.cumsum(np.fromiter(map(len, words), np.int64, len(words))))
        firsts = np.cumsum([0, *map(len, split)])
        offsets, shift = np.append(0, np.cumsum(sizes))[firsts], np.repeat(word_starts[:-1], sizes)
        start, stop = (borders + np.repeat(word_starts[firsts[:-1]], counts)[:, None]).T
        ids, starts, stops = table.T
        spans = np.stack([np.searchsorted(stops + shift, start, "right"), np.searchsorted(starts + shift, stop)], 1)
        own_spans = spans - np.repeat(offsets[:-1], counts)[:, None]
        own_spans = own_spans.clip(0, np.repeat(np.diff(offsets), counts)[:, None])
        return TokenBatch(ids.copy(), offsets, own_spans), exact

    def _learnt(self, words: Sequence[str]) -> dict[str, bytes]:
        known = self._known = self._known if len(self._known) < _MOST_WORDS else {}
        inner, lines = [], []
        for word in set(words).difference(known):
            if _INNER.fullmatch(word):
                inner.append(word)
            else:
                lines.append([_BEFORE, word] if _NOT_FIRST.match(word) else [word])
        lines += [[_BEFORE, *inner[at : at + _IN_A_LINE]] for at in range(0, len(inner), _IN_A_LINE)]
        known.update(zip(itertools.chain.from_iterable(lines), self._each_word(lines), strict=True))
        return known

    def _each_word(self, lines: Sequence[Sequence[str]]) -> list[bytes]:
        """Encodes each line as one text, as a call costs more than a word does, and takes the results apart."""
        encodings = self._tokenizer.encode_batch(list(map("".join, lines)))
        counts, flat = list(map(len, encodings)), itertools.chain.from_iterable
        ids = np.fromiter(flat(encoding.ids for encoding in encodings), np.int64)
        places = np.fromiter(flat(flat(encoding.offsets for encoding in encodings)), np.int64).reshape(-1, 2)
        sizes, ends = np.fromiter(map(len, flat(lines)), np.int64), np.cumsum([0, *map(len, lines)])
        sizes[ends[1:] - 1] += 1  # a gap after each line, so that an empty token at its end stays in it
        word_starts = np.append(0, np.cumsum(sizes))
        places += np.repeat(word_starts[ends[:-1]], counts)[:, None]
        owners = np.searchsorted(word_starts, places[:, 0], "right") - 1
        table = np.column_stack([ids, places - word_starts[owners, None]]).astype(np.int32)
        data, edges = table.tobytes(), np.searchsorted(owners, np.arange(len(word_starts))) * 3 * table.itemsize
        return [data[start:stop] for start, stop in itertools.pairwise(edges.tolist())]


def _is_suitable(text: str, words: Sequence[str]) -> bool:
    """Text with few spaces has nothing to reuse, and a first word must not look like a later one.

    Where a normaliser deletes a control character, `tokenizers` can shift the offsets of the words that follow.
    """
    is_visible = text.replace("\n", "").replace("\t", "").isprintable()
    return is_visible and len(text) < _LONGEST_MEAN * (len(words) + 8) and not _NOT_FIRST.match(text)


def _require_independent_words(description: Description, vocabulary: Mapping[str, int]) -> None:
    if description.options["type"] != "Unigram":
        raise ValueError("it is no unigram model")
    for step in [*description.normalizers, *description.pre_tokenizers]:
        on_spaces = step.get("pattern") in _SPACE_PATTERNS and step.get("content", " ") in (" ", "▁")
        if step["type"] not in _LOCAL and not (on_spaces and not step.get("invert")):
            raise ValueError(f"its {step['type']} step may reach across words")
    if not any(step["type"] == "WhitespaceSplit" or step.get("split") for step in description.pre_tokenizers):
        raise ValueError("it does not split words")  # so ties could fall by the score of what came before
    added = [token["content"] + " " for token in description.added]  # what follows one is a new start
    if _ACROSS.search("\n".join([*vocabulary, *added])):
        raise ValueError("some token reaches across words")
