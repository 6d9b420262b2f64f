"""A user's mistake ends in one line that names the remedy; only our own bugs show a traceback."""

import importlib
import io
import os
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

tell_other_ranks: list[Callable[[Exception], None]] = []  # filled by support/ranks.py


class UserError(Exception):
    """Something that the user can put right. The message says what, and how."""


class Diverged(UserError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"the loss or its gradient is not finite at step {step}. Checkpoints are untouched; "
            "start anew with lower learning rates or, after fp16, resume in another --precision"
        )


class OutOfMemory(UserError):
    retry_with = 0  # a micro-batch that may fit, where the choice is ours


def need(module: str, extra: str) -> Any:
    """Import a library that the core does not depend on."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"in the flatgpt folder, run: pip install '.[{extra}]'"
        if _installed():
            remedy = f"run: pip install 'flatgpt[{extra}]'"
        raise UserError(f"this needs {module} ({error}); {remedy}") from error


def command(module: str) -> str:
    """What the user types to run one of our modules, spelled as this process was started."""
    if _installed():
        return f"flatgpt {module.removeprefix('recipes.')}"
    # `make train` uses an interpreter that is not on the PATH.
    path, here = Path(sys.executable), Path.cwd()
    python = shlex.quote(str(path.relative_to(here))) if path.is_relative_to(here) else "python"
    return f"{python} -m {module}" if "." in module else f"{python} {module}.py"


def _installed() -> bool:
    return sys.argv[0].startswith("flatgpt ")  # as __main__.py sets it


def summary(error: BaseException) -> str:
    """Another library's error, short enough to quote in one line of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def run_command(main: Callable[[], None]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    status, among_ranks = 0, int(os.environ.get("WORLD_SIZE", 1)) > 1
    try:
        if signal.getsignal(signal.SIGINT) is _stop_importing:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        main()
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        status = 130
    except BrokenPipeError:  # the reader has had enough, as in `sample.py ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        sys.stderr.write(f"error: {error}\n")  # in one write, so that ranks do not interleave
        status = 1
        for tell in tell_other_ranks if among_ranks else []:
            tell(error)
    if among_ranks:
        leave(status)
    if status:
        sys.exit(status)


def leave(status: int) -> NoReturn:
    """Exit at once. An orderly exit would wait for ranks that are themselves waiting for us."""
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def _stop_importing(*_: object) -> None:
    print("\ninterrupted", file=sys.stderr)
    leave(130)


def _is_our_command() -> bool:
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve()
    root = Path(__file__).resolve().parent
    commands = "train sample data sweep bench eval_revisions publish"
    if script.name == "__main__.py":
        return root == script.parent or script.is_relative_to(root / "recipes")
    return root == script.parent and script.stem in commands.split()


# torch takes seconds to import, and Ctrl-C then would end in a traceback from deep inside it. So
# each command imports this file first.
if _is_our_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _stop_importing)
