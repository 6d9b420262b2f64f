"""Work on all cores, with the results in the order of the jobs."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def cores() -> int:
    """Those that this process may use, which in a container or a cluster job is not all."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_order(
    submit: Callable[[T], Future[Any]], jobs: Iterable[T]
) -> Iterator[tuple[T, Future[Any]]]:
    """Each job with its future. `submit` hands a job to a pool of threads or of processes. Only a
    few are under way at a time, where a pool's `map` would first read all of them into memory."""
    pending: deque[tuple[T, Future[Any]]] = deque()
    for job in jobs:
        pending.append((job, submit(job)))
        if len(pending) > 2 * cores():
            yield pending.popleft()
    yield from pending
