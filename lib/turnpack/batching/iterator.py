"""A Grain iterator over Batches, whose saved state says which run it belongs to."""

import atexit
import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import grain
import numpy as np

from turnpack.errors import require_count
from turnpack.values import Batch

STATE_VERSION = 1
NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # threads only fight over the GIL here
_PIPED = grain.experimental.DatasetOptions(min_shm_size=2**23)  # for less, a pipe is as quick as shared memory
_running: "weakref.WeakSet[BatchIterator]" = weakref.WeakSet()


class Run(Protocol):
    def _identity(self) -> dict[str, Any]:
        """All that a state belongs to."""

    def _position(self, step: int) -> int:
        """Samples handed out before this step."""

    def _from(self, position: int) -> tuple[int, grain.MapDataset]:
        """The step that holds this sample, and the batches from that sample on."""


class BatchIterator(grain.DatasetIterator):
    """Hands out batches in order. Its state counts those handed out, not those that workers hold ready.

    Attributes:
        step: The number of the batch that comes next.
    """

    def __init__(self, run: Run, workers: int) -> None:
        super().__init__()
        self._reader: grain.DatasetIterator | None = None
        require_count("workers", workers, 0)
        self._run, self._workers = run, workers
        self._position = 0
        self.step, self._rest = run._from(0)

    def __next__(self) -> Batch:
        self._assert_not_closed()
        try:
            batch = next(self._started())
        except BaseException:
            self._seek(self._position)  # a failed step is tried again by the next call, never passed over
            raise
        self.step += 1
        self._position = self._run._position(self.step)
        # An array in shared memory would hold two file descriptors for as long as the caller keeps it.
        return {name: array if type(array) is np.ndarray else np.array(array) for name, array in batch.items()}

    def get_state(self) -> dict[str, Any]:
        """A small JSON value, the same on every rank."""
        return {"version": STATE_VERSION, "position": self._position, **self._run._identity()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position. Raises `ValueError` if it was saved for other data or settings."""
        if not isinstance(state, Mapping) or not {"version", "position"} <= state.keys():
            raise ValueError(f"Expected the dict that get_state() gave, but found {state!r:.200}.")
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"This state has format version {state['version']!r}, and this turnpack reads version "
                f"{STATE_VERSION}. Upgrade turnpack."
            )
        require_count("The state's position", state["position"], 0)
        if differences := _differences(state, self._run._identity()):
            raise ValueError(f"This state belongs to another run: {'; '.join(differences)}.")
        self._seek(int(state["position"]))

    def start_prefetch(self) -> None:
        self._started().start_prefetch()

    def close(self) -> None:
        self._stop()
        super().close()

    def _seek(self, position: int) -> None:
        self._stop()
        self._position = position
        self.step, self._rest = self._run._from(position)

    def _started(self) -> grain.DatasetIterator:
        if self._reader is None:
            stream = self._rest.to_iter_dataset(NO_THREADS)
            if workers := min(self._workers, len(self._rest)):
                stream = grain.experimental.WithOptionsIterDataset(stream, _PIPED)
                stream = stream.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
            self._reader = iter(stream)
            _running.add(self)
        return self._reader

    def _stop(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None


@atexit.register
def _stop_all() -> None:
    """Any later, the modules that Grain needs to stop its workers are gone."""
    for iterator in list(_running):
        iterator._stop()


def _differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    changed = [name for name in now if saved.get(name) != now[name]]
    if changed == ["order"]:
        return ["the order differs for the same seed, so Grain's shuffle has changed; use the earlier Grain"]
    names = {"fingerprint": "the data's fingerprint"}
    return [
        f"{names.get(name, name)} was {saved.get(name)!r} and is now {now[name]!r}"
        for name in changed
        if name != "order"
    ]
