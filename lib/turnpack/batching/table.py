"""What batching needs to know of its examples, whether they are a Corpus, a list or a lazy chain."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import xxhash

from turnpack.errors import DataError
from turnpack.values import Example, ExampleArrays, Floats, Ints, Origin, element_of


@dataclass(frozen=True, eq=False)
class Mixture:
    """Where the examples of a mixture come from.

    Attributes:
        sources: The names of the corpora that were mixed.
        source_ids: For each example, the index of its source.
        identities: For each example, a number that only its copies share.
    """

    sources: tuple[str, ...]
    source_ids: Ints
    identities: Ints


class ExampleTable(Protocol):
    """Examples whose lengths are known without reading them, so that a run can be planned ahead."""

    @property
    def lengths(self) -> Ints: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def pad_id(self) -> int | None: ...

    @property
    def mixture(self) -> Mixture | None: ...

    def weight_sums(self, indices: Sequence[int]) -> Floats:
        """The loss weight of each of these examples."""

    def read(self, indices: Sequence[int]) -> Sequence[Example | ExampleArrays]:
        """These examples, with no more than a batch needs."""

    def __getitem__(self, index: int) -> Example: ...

    def __len__(self) -> int: ...


_Table = TypeVar("_Table", bound=ExampleTable)


class Tabulated(Sequence[Example], Generic[_Table]):
    """A public sequence of examples, which is a Corpus, in front of the table that batching reads."""

    def __init__(self, table: _Table) -> None:
        self._table = table


def table_of(examples: Tabulated[_Table]) -> _Table:
    return examples._table


class ListTable:
    """A list of Examples, as an `ExampleTable`."""

    pad_id = mixture = None

    def __init__(self, examples: Iterable[Example]) -> None:
        self._examples = tuple(checked(example, index) for index, example in enumerate(examples))
        self.lengths = np.array([len(example) for example in self._examples], np.int64)

    @functools.cached_property
    def fingerprint(self) -> str:
        return _digest(self._examples)

    def weight_sums(self, indices: Sequence[int]) -> Floats:
        return np.array([example.weights[1:].sum(dtype=np.float64) for example in self.read(indices)])

    def read(self, indices: Sequence[int]) -> Sequence[Example]:
        return [self._examples[index] for index in indices]

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]

    def __len__(self) -> int:
        return len(self._examples)


@dataclass(frozen=True)
class LazyChain:
    """A Grain chain, whose elements are made when they are asked for and may be `None`."""

    chain: Any
    pad_id = mixture = None

    @functools.cached_property
    def fingerprint(self) -> str:
        """A best effort: the length, and eight examples spread over the chain."""
        places = sorted({(len(self) - 1) * step // 7 for step in range(8)})
        return f"{len(self)}-{_digest(example for example in self.read(places) if example is not None)}"

    def read(self, indices: Sequence[int]) -> Sequence[Example | None]:
        return [self[index] for index in indices]

    def __getitem__(self, index: int) -> Example | None:
        element = element_of(self.chain, index)
        return None if element is None else checked(element, index)

    def __len__(self) -> int:
        return len(self.chain)


def checked(example: object, index: int) -> Example:
    """The example, once it is known to be one that can be trained on."""
    if not isinstance(example, Example):
        raise TypeError(
            f"Element {index} is a {type(example).__name__}, not an Example. Give rows to prepare() first, "
            "or end the chain with Mask() or Truncate()."
        )
    if not np.isfinite(example.weights).all():
        text = f"Example {index} has a weight that is not a finite number."
        raise DataError(text, reason="bad weight", origin=example.origin)
    return example


def origin_of(example: Example, index: int) -> Origin:
    return Origin(index) if example.origin is None else example.origin


def _digest(examples: Iterable[Example]) -> str:
    state = xxhash.xxh3_128()
    for example in examples:
        state.update(len(example).to_bytes(8, "little") + example.tokens.tobytes() + example.weights.tobytes())
    return state.hexdigest()
