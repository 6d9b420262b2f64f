"""A user's mistake ends in one line that names the remedy; only our own bugs show a traceback."""

import importlib
import io
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

OUT_OF_MEMORY = "out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED"
# Errors of torch that a user can put right, by the words in them.
_REMEDIES = {
    OUT_OF_MEMORY: "out of memory; try a smaller --micro-batch, fewer --samples or a smaller model",
    "InductorError|BackendCompilerFailed": "compiling failed; give --no-compile",
    "connectFullMesh": "the ranks cannot reach each other; on every node, set GLOO_SOCKET_IFNAME",
    "by (remote )?peer|Broken pipe": "another rank has ended: it said why, or it was killed",
    "Timed out waiting": "another rank does not answer; if it is slow, raise FLATGPT_TIMEOUT",
}


class UserError(Exception):
    """Something that the user can put right. The message says what, and how."""


class Incompatible(UserError):
    """A file is whole, but was written by other code than this."""


class Diverged(UserError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"the loss or its gradient is not finite at step {step}. Checkpoints are untouched; "
            "start anew with lower learning rates or, after fp16, resume in another --precision"
        )


def need(module: str, extra: str) -> Any:
    """Import a library that the core does not depend on."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs {module} ({error}); {how_to_install(extra)}") from error


def how_to_install(extra: str) -> str:
    return f"in the flatgpt folder, run: pip install '.[{extra}]'"


def command(module: str) -> str:
    """What the user types to run one of our modules, spelled as this process was started."""
    if sys.argv[0].startswith("flatgpt "):  # installed; __main__.py sets this
        return f"flatgpt {module.removeprefix('recipes.')}"
    python = "python"
    if Path(sys.executable).is_relative_to(Path.cwd()):  # `make train`'s, which is not on the PATH
        python = shlex.quote(os.path.relpath(sys.executable))
    return f"{python} -m {module}" if "." in module else f"{python} {module}.py"


def summary(error: BaseException) -> str:
    """Another library's error, short enough to quote in one line of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def explained(what: str, advice: str = "") -> Iterator[None]:
    """Around a library that fails in ways of its own, with errors that share no base class."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what}: {summary(error)}{advice}") from error


def run_command(main: Callable[[], None]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        main()
    except KeyboardInterrupt:
        leave("\ninterrupted", 130)
    except BrokenPipeError:  # the reader has had enough, as in `sample.py ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        leave(f"error: {error}", 1)
    except RuntimeError as error:
        for signs, remedy in _REMEDIES.items():
            if re.search(signs, repr(error)):
                leave(f"error: {remedy} ({summary(error)})", 1)
        raise


def leave(message: str, status: int) -> NoReturn:
    sys.stderr.write(message + "\n")  # in one write, so that ranks do not interleave
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        os._exit(status)  # an orderly exit would wait for ranks that are waiting for us
    sys.exit(status)
