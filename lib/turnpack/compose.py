"""Several transforms as one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Chain:
    transforms: tuple[Callable[[Any], Any], ...]

    def __call__(self, value: Any) -> Any:
        for transform in self.transforms:
            if value is None:
                break
            value = transform(value)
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
    return _Chain(transforms)
