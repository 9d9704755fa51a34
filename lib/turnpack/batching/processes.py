"""Runs one function in other processes, and notices when one of them dies.

Grain's and Python's own pools keep both ends of a worker's pipe open, so they wait for ever for the rest of a
result whose sender was killed. Here only the worker holds its end, and its death ends the read.
"""

import contextlib
import gc
import multiprocessing
import os
import queue
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import Any

from tqdm import TMonitor

from turnpack.batching.channel import pack, receive, send, unpack

_SECONDS_TO_EXIT = 10


def can_fork() -> bool:
    """Whether this is Linux, and no other thread of Python could hold a lock that a copy of this process would need."""
    threads = [thread for thread in threading.enumerate() if not isinstance(thread, TMonitor)]  # workers draw no bars
    return sys.platform == "linux" and len(threads) == 1


class Pool:
    """Up to `size` processes. `environment` is set in all of them.

    They are spawned, each when a job first needs it. With `fork` they are instead copies of this process, made at
    once, which need not import or load anything. Ask for that only if `can_fork()`, and only for a function that
    never calls JAX, PyTorch or a user's code: a copy has the locks of their threads, but not the threads.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        size: int,
        environment: Mapping[str, str] | None = None,
        fork: bool = False,
    ) -> None:
        self._function = [] if fork else pack(function)
        self._size, self._environment = size, dict(environment or {})
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._workers: list[BaseProcess] = []
        self._owner = os.getpid()
        if fork:
            with warnings.catch_warnings():  # Python and JAX warn of the threads that the function does not need
                warnings.filterwarnings("ignore", r".*\bfork\(\)")
                feeders = [self._start("fork", function) for _ in range(size)]
            for feeder in feeders:  # only now, so that no process is copied while they run
                feeder.start()

    def submit(self, job: Any) -> Future[Any]:
        """The future raises what the function raised, or `BrokenProcessPool` if its process died."""
        if len(self._workers) < self._size:
            self._start("spawn").start()
        future: Future[Any] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        self._jobs.put((future, job))
        return future

    def close(self) -> None:
        """Idle processes exit in good order. If work is left, they are killed."""
        if os.getpid() != self._owner:  # a fork has a copy of this pool, but the processes are not its own
            return
        workers, self._workers = self._workers, []
        patience = 0 if self._unfinished else _SECONDS_TO_EXIT
        for _ in workers:
            self._jobs.put(None)
        for process in workers:
            process.join(patience)
            process.kill()
            process.join()

    def _start(self, method: str, inherited: Callable[[Any], Any] | None = None) -> threading.Thread:
        """Starts a process, and gives the thread that is to hand it jobs."""
        context: Any = multiprocessing.get_context(method)
        ours, theirs = socket.socketpair()
        with theirs:
            process = context.Process(target=_serve, args=(theirs, self._environment, inherited), daemon=True)
            process.start()
        self._workers.append(process)
        return threading.Thread(target=self._feed, args=(ours, process), daemon=True)

    def _feed(self, channel: socket.socket, process: BaseProcess) -> None:
        channel.settimeout(None)
        with channel, contextlib.suppress(OSError):
            with contextlib.suppress(OSError):  # a process that died at its start fails its first job
                send(channel, self._function)
            for future, job in iter(self._jobs.get, None):
                try:
                    future.set_result(_ask(channel, process, job))
                except Exception as error:
                    future.set_exception(error)
            send(channel, [])


def _ask(channel: socket.socket, process: BaseProcess, job: Any) -> Any:
    question = pack(job)
    try:
        send(channel, question)
        answer = receive(channel)
    except (EOFError, OSError):
        raise BrokenProcessPool(
            f"The worker process {process.pid} has died. If it printed no error it was killed, perhaps for want of "
            "memory: use fewer workers."
        ) from None
    result, error, trace = unpack(answer)
    if error is not None:
        raise error from RuntimeError(f"In a worker process:\n{trace}")
    return result


def _serve(channel: socket.socket, environment: Mapping[str, str], function: Callable[[Any], Any] | None) -> None:
    gc.freeze()  # what a fork inherits is the parent's to clean up, and looking through it would copy its pages
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then closes the pool
    multiprocessing.current_process().daemon = False  # so that the function may start processes of its own
    threading.Thread(target=_end_with_parent, daemon=True).start()
    channel.settimeout(None)
    with channel, contextlib.suppress(EOFError, OSError):
        packed = receive(channel)
        while question := receive(channel):
            try:
                function, packed = function or unpack(packed), []
                answer = pack((function(unpack(question)), None, None))
            except Exception as error:
                answer = pack((None, _portable(error), traceback.format_exc()))
            send(channel, answer)


def _portable(error: Exception) -> Exception:
    """The error, or its text if it does not survive pickling."""
    try:
        unpack(pack(error))
    except Exception:
        return RuntimeError("".join(traceback.format_exception_only(error)))
    return error


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
