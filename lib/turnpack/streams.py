"""A chain over a Grain stream. It makes its elements a block at a time, and passes over those that it drops."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import grain

from turnpack.pipeline import Chain, Transform, unmapped

BLOCK = 512
"""The most elements that are read ahead."""

NO_THREADS = grain.ReadOptions(0, 0)
_NOTHING = Chain(())


class Stream(grain.IterDataset):
    """Unlike those of Grain's own streams, its maps add up to one chain, and never give `None`."""

    def __init__(self, parent: grain.IterDataset, chain: Chain = _NOTHING) -> None:
        super().__init__(parent)
        self._base, self._chain = parent, chain

    def __iter__(self) -> grain.DatasetIterator:
        base = self._base.map_with_index(_numbered) if self._chain.is_random else self._base
        return _Ahead(iter(base), self._chain)

    def with_parent(self, parent: grain.IterDataset) -> "Stream":
        return Stream(parent, self._chain)

    def map(self, transform: Any) -> "Stream":
        return Stream(self._base, self._chain.then(transform))

    def apply(self, transformations: Any) -> grain.IterDataset:
        dataset = self
        for one in transformations if isinstance(transformations, Sequence) else [transformations]:
            dataset = dataset.map(one) if isinstance(one, Transform) else grain.IterDataset.apply(dataset, one)
        return dataset

    def filter(self, transform: Any) -> "Stream":
        return Stream(super().filter(transform))

    def random_map(self, *args: Any, **kwargs: Any) -> "Stream":
        return Stream(super().random_map(*args, **kwargs))


def in_blocks(stream: grain.IterDataset) -> grain.IterDataset:
    """The same elements but for `None`, and sooner if the stream ends in transforms that Grain's own `map` calls."""
    base, chain = unmapped(stream)
    if len(base.parents) == 1 and isinstance(indexed := base.parents[0], grain.MapDataset):
        for options in None, NO_THREADS:
            if str(indexed.to_iter_dataset(options)) == str(base):
                rows, first = unmapped(indexed)
                return Stream(rows.to_iter_dataset(options), first.then(chain))
    return Stream(base, chain) if chain.links else stream


def _numbered(index: int, element: Any) -> tuple[int, Any]:
    return index, element


class _Ahead(grain.DatasetIterator):
    """Its state is that of its parent after the last element that it has handed out.

    Blocks begin small and grow, so that the first element comes at once.
    """

    def __init__(self, parent: grain.DatasetIterator, chain: Chain) -> None:
        super().__init__(parent)
        self._rows, self._chain, self._size = parent, chain, 1
        self._made: Iterator[tuple[Any, Any]] = iter(())
        self._state: Any = None

    def __next__(self) -> Any:
        while True:
            for element, state in self._made:
                self._state = state
                if element is not None:
                    return element
            self._made = self._next_block()

    def get_state(self) -> Any:
        return self._rows.get_state() if self._state is None else self._state

    def set_state(self, state: Any) -> None:
        self._rows.set_state(state)
        self._made, self._state, self._size = iter(()), None, 1

    def _next_block(self) -> Iterator[tuple[Any, Any]]:
        self._state = None
        if not self._chain.links:
            return iter([(next(self._rows), None)])
        size, self._size = self._size, min(2 * self._size, BLOCK if self._chain.has_stages else 1)
        states = [self._rows.get_state()]
        try:
            made = self._over(size, states)
        except Exception as fault:
            if size == 1:
                raise
            self.set_state(states[0])
            return self._up_to(fault, len(states))
        except BaseException:  # such as Ctrl-C, after which a run may save its state
            self.set_state(states[0])
            raise
        if not made:
            raise StopIteration
        return zip(made, states[1:], strict=True)

    def _up_to(self, fault: Exception, count: int) -> Iterator[tuple[Any, Any]]:
        """The elements of a block that has failed, one by one, so that those before the fault are not lost."""
        for _ in range(count):
            self._state = None
            yield from ((element, None) for element in self._over(1, [self._rows.get_state()]))
        raise fault

    def _over(self, size: int, states: list[Any]) -> list[Any]:
        """`states` holds the parent's state, and gets that after each element."""
        seeds: list[int] = []

        def read() -> Iterator[Any]:
            if len(states) > 1:  # a fast path has failed its check, so the block is read again
                self._rows.set_state(states[0])
                del states[1:], seeds[:]
            for element in itertools.islice(self._rows, size):
                states.append(self._rows.get_state())
                if self._chain.is_random:
                    seed, element = element or (0, None)
                    seeds.append(seed)
                yield element

        return self._chain.over(read, seeds)
