"""Long jobs: in chunks, on all cores, and with a line that shows how far they have come."""

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from errors import UserError
from ingest.textfiles import Unusable
from support.console import Skipped, StatusLine, duration
from support.workers import cores, in_order

T = TypeVar("T")
U = TypeVar("U")


def progress(items: Iterable[T], total: int, verb: str) -> Iterator[T]:
    began = time.monotonic()
    with StatusLine() as status:
        for done, item in enumerate(items, 1):
            if status.is_due():
                left = duration((time.monotonic() - began) * (total / done - 1))
                status.show(f"{verb} {done:,} of {total:,}  {left} left", done / total)
            yield item


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def by_length(
    work: Callable[[list[T]], Iterable[U]], items: Sequence[T], size: int, length: Any = len
) -> list[U]:
    """Each item's result. `work` gets `size` items of like length, so that little is padding."""
    found: dict[int, U] = {}
    for batch in chunks(sorted(range(len(items)), key=lambda n: length(items[n])), size):
        found.update(zip(batch, work([items[n] for n in batch]), strict=True))
    return [found[n] for n in sorted(found)]


def in_workers(
    work: Callable[[Any], U], items: Iterable[Any], size: int, skipped: Skipped
) -> Iterator[tuple[Any, U]]:
    """Each item with its result, from all cores, `size` items to a process at a time. An item for
    which `work` fails is skipped, under its `name`."""
    pool = _new_pool(cores())

    def submit(chunk: list[Any]) -> Future[list[Any]]:
        nonlocal pool
        with suppress(BrokenProcessPool):
            return pool.submit(_attempt, work, chunk)
        pool = _new_pool(cores())
        return submit(chunk)

    try:
        for chunk, done in in_order(submit, chunks(items, size)):
            has_crashed = isinstance(done.exception(), BrokenProcessPool)
            results = _alone(work, chunk) if has_crashed else done.result()
            for item, result in zip(chunk, results, strict=True):
                if isinstance(result, Unusable):
                    skipped.add(str(result), item.name)
                else:
                    yield item, result
    finally:
        pool.shutdown(cancel_futures=True)


def _alone(work: Callable[[T], Any], chunk: list[T]) -> list[Any]:
    """A parser that is written in C++ can take its process down, and every chunk under way with it.
    So those are tried again apart, and then the guilty one item by item."""
    with _new_pool(1) as pool, suppress(BrokenProcessPool):
        return pool.submit(_attempt, work, chunk).result()
    if len(chunk) == 1:
        return [Unusable("inputs that crash the parser")]
    return [_alone(work, [item])[0] for item in chunk]


def _keep_quiet() -> None:
    """Only the parent speaks: it answers Ctrl-C, once, and counts what a parser could not read."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends its workers with this one
    for output in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)


_new_pool = partial(ProcessPoolExecutor, initializer=_keep_quiet)


def _attempt(work: Callable[[T], Any], chunk: list[T]) -> list[Any]:
    results = []
    for item in chunk:
        try:
            results.append(work(item))
        except UserError:
            raise
        except Unusable as reason:
            results.append(reason)
        except Exception:  # one odd file in 100,000 must not end the job
            results.append(Unusable("inputs that cannot be parsed"))
    return results
