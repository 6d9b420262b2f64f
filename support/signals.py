"""Ctrl-C, `kill` and a closed terminal all ask a command to stop, so they are handled alike."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


@contextmanager
def on_stop(handler: Any) -> Iterator[None]:
    """Meanwhile, each of those signals calls `handler(number, frame)`."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # Windows lacks it, and `nohup` has it ignored
    with ExitStack() as undo:
        with suppress(ValueError):  # only the main thread may set a handler
            for number in numbers:
                earlier = signal.signal(number, handler)
                undo.callback(signal.signal, number, earlier)
        yield
