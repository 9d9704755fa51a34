"""Cuts a source into shards, and runs one function on each: here, in processes, or wherever the user says."""

import collections
import concurrent.futures
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import cloudpickle
from tqdm import tqdm

from turnpack.errors import require_count
from turnpack.rows.blocks import Block

Job = TypeVar("Job")
Result = TypeVar("Result")

_ROWS = (2**11, 2**16)
_BYTES = (2**21, 2**26)
_installed: list[Callable[[Any], Any]] = []


class Workers(Protocol):
    """Like `map`: results in order, and jobs taken no faster than they are done."""

    def __call__(self, function: Callable[[Job], Result], jobs: Iterable[Job], /) -> Iterator[Result]: ...


def as_workers(workers: int | Workers) -> Workers:
    if callable(workers):
        return workers
    require_count("workers", workers, 0)
    return _Processes(workers) if workers > 1 else map


def shards_of(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Groups by the data alone. Shards grow, so that small data keeps workers busy and large data has few files."""
    group: list[Block] = []
    rows = size = all_rows = all_size = 0
    with progress() as bar:
        for block in blocks:
            group.append(block)
            rows, size = rows + len(block), size + block.records.nbytes
            if rows >= _target(all_rows, *_ROWS) or size >= _target(all_size, *_BYTES):
                yield group
                bar.update(rows)
                group, all_rows, all_size, rows, size = [], all_rows + rows, all_size + size, 0, 0
        if group:
            yield group


def progress(rows: Iterable[Any] | None = None) -> Any:
    """A bar that shows only on a terminal, and only once the work has taken a second."""
    return tqdm(rows, desc="preparing", unit=" rows", unit_scale=True, delay=1, leave=False, disable=None)


def _target(so_far: int, least: int, most: int) -> int:
    return min(max(so_far // 16, least), most)


def in_order(
    submit: Callable[[Job], Any], wait: Callable[[Any], Result], jobs: Iterable[Job], ahead: int
) -> Iterator[Result]:
    """Keeps up to `ahead` jobs under way."""
    pending: collections.deque[Any] = collections.deque()
    for job in jobs:
        pending.append(submit(job))
        if len(pending) >= ahead:
            yield wait(pending.popleft())
    while pending:
        yield wait(pending.popleft())


@dataclass(frozen=True)
class _Processes:
    count: int

    def __call__(self, function: Callable[[Job], Result], jobs: Iterable[Job], /) -> Iterator[Result]:
        spawn = multiprocessing.get_context("spawn")  # a fork would copy the locks of JAX's and CUDA's threads
        # Sent as a start-up argument, the function would block each start until that worker had read it.
        functions = spawn.Queue()
        functions.cancel_join_thread()
        pickled = cloudpickle.dumps(function)
        for _ in range(self.count):
            functions.put(pickled)
        pool = concurrent.futures.ProcessPoolExecutor(self.count, spawn, _install, (functions,))
        try:
            yield from in_order(
                lambda job: pool.submit(_run, job), lambda done: done.result(), jobs, 2 * self.count + 1
            )
        except concurrent.futures.BrokenExecutor as error:
            error.add_note('Workers are spawned, so a script must call prepare under `if __name__ == "__main__":`.')
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _install(functions: Any) -> None:
    os.environ.update(RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _installed.append(cloudpickle.loads(functions.get()))


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _run(job: Any) -> Any:
    return _installed[0](job)
