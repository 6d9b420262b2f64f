"""Long jobs: in chunks, on all cores, and with a line that shows how far they have come."""

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from devices import cores
from errors import UserError
from ingest.textfiles import Unusable
from support.console import Skipped, StatusLine, duration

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
    which `work` fails is skipped, under its `name`.

    Parsers written in C++ can take their whole process down. Then the items under way are tried
    one by one, so that only the guilty one is lost.
    """
    new_pool = partial(ProcessPoolExecutor, cores(), initializer=_keep_quiet)
    pool = new_pool()

    def run(chunk: list[Any]) -> list[Any]:
        nonlocal pool
        try:
            return list(pool.map(partial(_attempt, work), chunk, chunksize=1 + size // 8))
        except BrokenProcessPool:
            pool = new_pool()
            if len(chunk) == 1:
                return [Unusable("inputs that crash the parser")]
            return [run([item])[0] for item in chunk]

    try:
        for chunk in chunks(items, size * cores()):
            for item, result in zip(chunk, run(chunk), strict=True):
                if isinstance(result, Unusable):
                    skipped.add(str(result), item.name)
                else:
                    yield item, result
    finally:
        pool.shutdown(cancel_futures=True)


def _keep_quiet() -> None:
    """Only the parent speaks: it answers Ctrl-C, once, and counts what a parser could not read."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends its workers with this one
    for output in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)


def _attempt(work: Callable[[T], Any], item: T) -> Any:
    try:
        return work(item)
    except UserError:
        raise
    except Exception as error:  # one odd file in 100,000 must not end the job
        return error if isinstance(error, Unusable) else Unusable("inputs that cannot be parsed")
