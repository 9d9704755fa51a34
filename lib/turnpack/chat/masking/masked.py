"""Many Examples in flat arrays, which is how `prepare` handles a block of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnpack.chat.values import Attached
from turnpack.values import Example, Ints


@dataclass(frozen=True, eq=False)
class Masked:
    """Examples end to end: number `i` is `tokens[offsets[i]:offsets[i + 1]]`, and likewise for its weights.

    A rule that concerns only a few of them is written for a single Example, and applied with `replaced`.

    Attributes:
        ends, end_offsets: Example `i` has the `turn_ends` `ends[end_offsets[i]:end_offsets[i + 1]]`.
        attached: The further fields of each Example.
        sources: For each example, the number of the rendering that it was made from.
    """

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    offsets: Ints
    ends: NDArray[np.int32]
    end_offsets: Ints
    attached: Sequence[Attached]
    sources: Sequence[int]

    def __len__(self) -> int:
        return len(self.attached)

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def example(self, number: int) -> Example:
        """Its arrays are views."""
        own = slice(self.offsets.item(number), self.offsets.item(number + 1))
        ends = self.ends[self.end_offsets.item(number) : self.end_offsets.item(number + 1)]
        fields: dict[str, Any] = dict(zip(Attached._fields, self.attached[number], strict=True))
        return Example(self.tokens[own], self.weights[own], turn_ends=tuple(ends.tolist()), **fields)

    def replaced(self, replacements: Mapping[int, Sequence[Example]]) -> "Masked":
        """A copy in which each of these numbers gives way to its examples. Giving none drops it."""
        if not replacements:
            return self
        parts, start = [], 0
        for number in sorted(replacements):
            parts.append(self._part(start, number))
            parts += [_single(example, self.sources[number]) for example in replacements[number]]
            start = number + 1
        return _joined([*parts, self._part(start, len(self))])

    def _part(self, start: int, stop: int) -> "Masked":
        offsets, end_offsets = self.offsets[start : stop + 1], self.end_offsets[start : stop + 1]
        own, ends = slice(offsets[0], offsets[-1]), self.ends[end_offsets[0] : end_offsets[-1]]
        others = self.attached[start:stop], self.sources[start:stop]
        return Masked(
            self.tokens[own], self.weights[own], offsets - own.start, ends, end_offsets - end_offsets[0], *others
        )


def _single(example: Example, source: int) -> Masked:
    ends = np.array(example.turn_ends, np.int32)
    attached = Attached(*(getattr(example, name) for name in Attached._fields))
    offsets, end_offsets = np.array([0, len(example)]), np.array([0, len(ends)])
    return Masked(example.tokens, example.weights, offsets, ends, end_offsets, [attached], [source])


def _joined(parts: Sequence[Masked]) -> Masked:
    def offsets(each: Sequence[Ints]) -> Ints:
        return np.cumsum(np.concatenate([[0], *(own[1:] - own[:-1] for own in each)]))

    return Masked(
        np.concatenate([part.tokens for part in parts]),
        np.concatenate([part.weights for part in parts]),
        offsets([part.offsets for part in parts]),
        np.concatenate([part.ends for part in parts]),
        offsets([part.end_offsets for part in parts]),
        [attached for part in parts for attached in part.attached],
        [source for part in parts for source in part.sources],
    )
