"""The progress bar that all long work shows."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

DELAY = 1.0  # seconds


def progress(items: Iterable[Any] | None, what: str, *, total: int | None = None, unit: str = "rows") -> Any:
    """A tqdm bar with the percentage, the rate and the time left, over `items` or for calls of `update`.

    It shows only on a terminal, and only once the work has taken a second. `total` defaults to `len(items)`.
    """
    return tqdm(items, what, total, unit=f" {unit}", unit_scale=True, delay=DELAY, leave=False, disable=None)
