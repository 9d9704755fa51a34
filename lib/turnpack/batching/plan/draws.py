"""Seeded random numbers that are a pure function of a key. numpy's generators may change; these may not."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from turnpack.values import Floats, Ints


def uniform(keys: Ints, salt: str) -> Floats:
    """A number in [0, 1) for each key."""
    bits = _mixed(keys.astype(np.uint64) + np.uint64(xxhash.xxh3_64_intdigest(salt.encode())))
    return (bits >> np.uint64(11)) / 2.0**53


def _mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
