"""What the user sees while work goes on. All of it goes to standard error."""

import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence

_CLEAR_LINE = "\r\033[K"
_NAMES_SHOWN = 3


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, any_rank: bool = False) -> None:
    """One line, usually from the first rank only."""
    if any_rank or is_first_rank():
        _write(_CLEAR_LINE * sys.stderr.isatty() + message + "\n")


def _write(text: str) -> None:
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:  # the terminal or the log's reader has gone, which is no reason to lose a run
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def warn(message: str) -> None:
    say(f"warning: {message}")


def count(number: float) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * (10 if letter == "k" else 1):
            return f"{number / size:.1f}{letter}"
    return f"{number:,.0f}"


def size(n_bytes: float) -> str:
    if n_bytes >= 1e9:
        return f"{n_bytes / 1e9:.2f} GB"
    return f"{n_bytes / 1e6:.3g} MB" if n_bytes >= 1e6 else f"{n_bytes / 1e3:.3g} kB"


def duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def columns(rows: Sequence[dict[str, str]]) -> str:
    """A table under the rows' keys, with the first column to the left and the rest to the right."""
    lines = [list(rows[0]), *([row.get(key, "") for key in rows[0]] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    )


class StatusLine:
    """A line that is redrawn on a terminal. In a log it is a plain line, written less often."""

    def __init__(self, silent: bool = False) -> None:
        self.silent, self.terminal = silent, sys.stderr.isatty()
        self.pause = 0.1 if self.terminal else 2.0
        self.shown = time.monotonic()

    def __enter__(self) -> "StatusLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self.terminal and not self.silent:
            _write(_CLEAR_LINE)

    def is_due(self) -> bool:
        return not self.silent and time.monotonic() - self.shown >= self.pause

    def show(self, text: str, done: float | None = None) -> None:
        if not self.is_due():
            return
        self.shown = time.monotonic()
        if self.terminal:
            if done is not None:
                text = f"[{'#' * round(12 * done):<12}] {text}"
            text = _CLEAR_LINE + text[: shutil.get_terminal_size().columns - 1]
        else:
            text, self.pause = text + "\n", min(2 * self.pause, 30)
        _write(text)

    def percent(self, doing: str) -> Callable[[float], None]:
        """A function that shows how much of some work is done."""
        return lambda done: self.show(f"{doing}  {done:.0%}", done)


class Skipped:
    """What was skipped: counted by reason, and reported with the first few names."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.names: dict[str, list[str]] = {}

    def add(self, reason: str, name: object) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _NAMES_SHOWN:
            self.names.setdefault(reason, []).append(str(name))

    def report(self) -> None:
        for reason, number in self.counts.items():
            names = self.names.get(reason, [])
            more = ["..."] if number > len(names) else []
            say(f"skipped {number:,} {reason}: {', '.join(names + more)}")
