"""Several transforms as one, and one transform on several elements."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from turnpack.values import Origin, element_of, origin_in, stopped_early

Transform: TypeAlias = Callable[[Any], Any]
Vectorized: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Chain:
    transforms: tuple[Callable[[Any], Any], ...]

    def __call__(self, value: Any) -> Any:
        given = value
        try:
            for transform in self.transforms:
                if value is None:
                    break
                value = transform(value)
        except StopIteration as error:  # a loop over the rows would take it for their end
            if (origin := origin_in(given)) is None:
                raise  # `batches` knows the row
            raise stopped_early("A function of the chain", origin) from error
        return value


def chain(*transforms: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One transform that applies these in order. As in Grain, `None` means dropped and ends the chain.

    >>> chain(str.strip, str.upper)(" ok ")
    'OK'
    """
    for position, transform in enumerate(transforms):
        if isinstance(transform, type) and transform.__module__.startswith("turnpack."):
            raise TypeError(f"Transform {position} is a class. Pass `{transform.__name__}(...)` instead.")
        if not callable(transform):
            raise TypeError(f"Transform {position} is {transform!r}, which cannot be called.")
    return Chain(transforms)


@functools.singledispatch
def vectorized(transform: object, following: Transform) -> Vectorized | None:
    """A quicker way to do a transform on many elements, given the one that follows it. Transforms register theirs."""
    return None


def reader_of(dataset: Any) -> Callable[[Sequence[int]], Sequence[Any]]:
    """Gives several elements of a Grain dataset, as indexing it with each would.

    If the dataset ends in maps of which one can be vectorized, that one gets all the elements in one call. Each
    element still goes through the maps before it, and then through those after it, without another in between.
    """
    parent, transforms = dataset, list[Transform]()
    # Grain offers no public way to a map's function. Should this one go, the elements are read one at a time.
    while type(parent).__name__ == "MapMapDataset" and (function := getattr(parent, "_map_fn", None)):
        (parent,), transforms = parent.parents, [*_unchained(function), *transforms]
        for place, pair in enumerate(itertools.pairwise(transforms)):
            if together := vectorized(*pair):
                before, after = Chain(tuple(transforms[:place])), Chain(tuple(transforms[place + 1 :]))
                return functools.partial(_read_together, parent, before, together, after)
    return functools.partial(_read_singly, dataset)


def _unchained(transform: Transform) -> list[Transform]:
    if isinstance(transform, Chain):
        return [inner for outer in transform.transforms for inner in _unchained(outer)]
    return [transform]


def _read_singly(dataset: Any, indices: Sequence[int]) -> list[Any]:
    return [element_of(dataset, index) for index in indices]


def _read_together(parent: Any, before: Chain, together: Vectorized, after: Chain, indices: Sequence[int]) -> list[Any]:
    given = [_applied(before, element_of(parent, index), index) for index in indices]
    made = iter(together([element for element in given if element is not None]))
    pairs = zip(given, indices, strict=True)
    return [None if element is None else _applied(after, next(made), index) for element, index in pairs]


def _applied(transforms: Chain, element: Any, index: int) -> Any:
    try:
        return transforms(element)
    except StopIteration as error:
        raise stopped_early("A function of the chain", Origin(index)) from error
