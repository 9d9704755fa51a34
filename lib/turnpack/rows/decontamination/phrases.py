"""The phrases of an evaluation set, and a search for all of them at once, in time linear in the text.

A phrase is compared by its letters alone, so "don't" equals "dont" and "don t". At each word of a text, the hash of
the next few letters is looked up among the phrases' openings. Where it is there, the hash of as many letters as
such a phrase has is looked up among the phrases, and what is found is then compared letter by letter.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnpack.rows.decontamination.words import Words, words_of
from turnpack.values import Ints

FEWEST_WORDS = 3
"""A question of fewer words would be found everywhere, so it matches only a text that holds nothing else."""

_BASE = 0x9E3779B97F4A7C15
_WINDOW = 2**15  # letters that are hashed at once, few enough for the processor's cache
_LONGEST_OPENING = 32
_LONGEST_HASHED = 256
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


class Match(NamedTuple):
    """The words that a row shares, as the row has them, and the number of the evaluation text that holds them."""

    words: str
    text: int


@dataclass(frozen=True, eq=False)
class Phrases:
    """Phrase `i` is the words `firsts[i]:stops[i]`. They are sorted by their `hashes`.

    Attributes:
        openings: The sorted hashes of the phrases' first letters, once for each length that such a phrase has.
        lengths: That length, in letters.
        opening_sizes: How many letters an opening may have: a few powers of two.
    """

    n: int
    words: Words
    firsts: Ints
    stops: Ints
    hashes: NDArray[np.uint64]
    openings: NDArray[np.uint64]
    lengths: Ints
    opening_sizes: Sequence[int]

    def search(self, rows: Sequence[Sequence[str]]) -> dict[int, Match]:
        """A match for each row that holds a phrase. A row is a list of texts, and a phrase may run across them."""
        words = words_of([text for row in rows for text in row])
        row_firsts = words.firsts[np.cumsum([0, *map(len, rows)])]
        found: dict[int, Match] = {}
        for window in _windows(words):
            firsts, stops, phrases = self._candidates(words, window)
            owners = row_firsts.searchsorted(firsts, "right") - 1
            within = stops <= row_firsts[owners + 1]
            for row, first, stop, phrase in sorted(np.stack([owners, firsts, stops, phrases], 1)[within].tolist()):
                if row not in found and (match := self._confirmed(words, first, stop, phrase)):
                    found[row] = match
        return found

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_filters"}

    @functools.cached_property
    def _filters(self) -> list[tuple[NDArray[np.bool_], np.uint64]]:
        """For each size, a table that tells by a hash's highest bits that it is no opening, and the shift to those."""
        filters, sizes = [], _opening_sizes(self.lengths)
        for own in (self.openings[sizes == size] for size in self.opening_sizes):
            bits = min(max(len(own).bit_length() + 5, 15), 25)
            table, shift = np.zeros(2**bits, bool), np.uint64(64 - bits)
            table[own >> shift] = True
            filters.append((table, shift))
        return filters

    def _candidates(self, words: Words, window: "_Window") -> tuple[Ints, Ints, Ints]:
        """The first word and the stop of what hashes like a phrase, and the number of the first such phrase."""
        low, high = words.firsts[:-1].searchsorted([window.first, window.stop])
        whole = words.firsts[low:high], words.firsts[low + 1 : high + 1]
        firsts, stops = map(np.concatenate, zip(whole, *self._opened(words, window), strict=True))
        hashes = window.hashes(words.starts[firsts], words.starts[stops] - words.starts[firsts])
        phrases = self.hashes.searchsorted(hashes)
        same = self.hashes.take(phrases, mode="clip") == hashes
        return firsts[same], stops[same], phrases[same]

    def _opened(self, words: Words, window: "_Window") -> Iterator[tuple[Ints, Ints]]:
        """The runs of whole words that open like a phrase and are as long as it."""
        opened = window.openings(words.starts[window.first : window.stop], self.opening_sizes)
        for hashes, (table, shift) in zip(opened, self._filters, strict=True):
            passed = np.flatnonzero(table.take((hashes >> shift).view(np.int64)))
            passed = passed[hashes[passed].argsort()]  # sorted keys are quicker to look up
            low, high = self.openings.searchsorted(hashes[passed]), self.openings.searchsorted(hashes[passed], "right")
            firsts = np.repeat(window.first + passed, high - low)
            ends = words.starts[firsts] + self.lengths[_ranges(low, high - low)]
            stops = words.starts.searchsorted(ends)
            fits = words.starts.take(stops, mode="clip") == ends
            yield firsts[fits], stops[fits]

    def _confirmed(self, words: Words, first: int, stop: int, phrase: int) -> Match | None:
        """In a short question, "2 + 12" is not "21 + 2", so there the numbers must agree too."""
        letters, quote = words.letters[words.starts[first] : words.starts[stop]], words.quote(first, stop)
        for number in range(phrase, self.hashes.searchsorted(self.hashes[phrase], "right")):
            own_first, own_stop = int(self.firsts[number]), int(self.stops[number])
            same = np.array_equal(letters, self.words.letters[slice(*self.words.starts[[own_first, own_stop]])])
            if own_stop - own_first < self.n:
                same = same and _numbers(quote) == _numbers(self.words.quote(own_first, own_stop))
            if same:
                return Match(quote, int(self.words.firsts.searchsorted(own_first, "right")) - 1)
        return None


def phrases_of(texts: Sequence[str], is_question: Sequence[bool], n: int) -> Phrases:
    """Every `n` words in a row of each text, and each question that is shorter than that, whole."""
    words = words_of(texts)
    counts = np.diff(words.firsts)
    made = np.where(counts >= n, counts - n + 1, (counts > 0) & np.asarray(is_question, bool))
    firsts = _ranges(words.firsts[:-1], made)
    stops = firsts + np.repeat(np.minimum(counts, n), made)
    starts, lengths = words.starts[firsts], words.starts[stops] - words.starts[firsts]
    sizes = _opening_sizes(lengths)
    hashes, openings = np.zeros((2, len(firsts)), np.uint64)
    for window in _windows(words):
        own = slice(*firsts.searchsorted([window.first, window.stop]))
        hashes[own], openings[own] = window.hashes(starts[own], lengths[own]), window.hashes(starts[own], sizes[own])

    searched = np.flatnonzero(stops - firsts >= min(n, FEWEST_WORDS))
    searched = searched[np.lexsort((lengths[searched], openings[searched]))]
    is_new = np.ones(len(searched), bool)
    is_new[1:] = (np.diff(openings[searched]) != 0) | (np.diff(lengths[searched]) != 0)
    searched, order = searched[is_new], hashes.argsort(kind="stable")
    opening_sizes = np.unique(sizes[searched]).tolist()
    return Phrases(
        n, words, firsts[order], stops[order], hashes[order], openings[searched], lengths[searched], opening_sizes
    )


@dataclass(frozen=True, eq=False)
class _Window:
    """The words `first:stop`, with the running sums of a polynomial hash from the letter `offset` on."""

    first: int
    stop: int
    offset: int
    sums: NDArray[np.uint64]

    def hashes(self, starts: Ints, lengths: Ints) -> NDArray[np.uint64]:
        starts = starts - self.offset
        sums = self.sums.take(starts + np.minimum(lengths, _LONGEST_HASHED)) - self.sums.take(starts)
        return sums * _powers()[1].take(starts)

    def openings(self, starts: Ints, sizes: Sequence[int]) -> Iterator[NDArray[np.uint64]]:
        """`hashes` for each of `sizes`, with the work that they share done once."""
        starts = starts - self.offset
        before, scale = self.sums.take(starts), _powers()[1].take(starts)
        return ((self.sums[size:].take(starts, mode="clip") - before) * scale for size in sizes)


def _windows(words: Words) -> Iterator[_Window]:
    for offset in range(0, len(words.letters), _WINDOW):
        letters = words.letters[offset : offset + _WINDOW + _LONGEST_HASHED]
        sums = np.zeros(len(letters) + _LONGEST_OPENING + 1, np.uint64)
        np.cumsum(letters * _powers()[0][: len(letters)], out=sums[1 : len(letters) + 1])
        first, stop = words.starts[:-1].searchsorted([offset, offset + _WINDOW]).tolist()
        yield _Window(first, stop, offset, sums)


@functools.cache
def _powers() -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """The powers of the base from the first on, and those of its inverse from the zeroth, modulo 2**64."""
    size = _WINDOW + _LONGEST_HASHED
    inverses = np.full(size, pow(_BASE, -1, 2**64), np.uint64)
    inverses[0] = 1
    return np.full(size, _BASE, np.uint64).cumprod(), np.cumprod(inverses)


def _opening_sizes(lengths: Ints) -> Ints:
    return np.minimum(2 ** np.log2(lengths).astype(np.int64), _LONGEST_OPENING)


def _ranges(starts: Ints, counts: Ints) -> Ints:
    """`range(start, start + count)` for each pair, end to end."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def _numbers(text: str) -> list[str]:
    return [number.replace(",", "").replace(".", "") for number in _NUMBER.findall(text)]
