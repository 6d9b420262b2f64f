"""Command-line flags as the fields of a dataclass, so that each is written once, with its help."""

import argparse
import math
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from errors import UserError

_BOUNDS = {
    "least": ("at least", operator.ge),
    "above": ("above", operator.gt),
    "below": ("below", operator.lt),
    "most": ("at most", operator.le),
}
# What nanoGPT calls some of our flags. By spelling, --block-size would be taken for --batch-size.
_NANOGPT = {
    "--block-size": "--context",
    "--max-iters": "--steps",
    "--learning-rate": "--lr",
    "--eval-interval": "--eval-every",
    "--eval-iters": "--val-tokens",
    "--gradient-accumulation-steps": "--micro-batch",
    "--dtype": "--precision",
}


def flag(default: Any, help: str, **details: Any) -> Any:
    """A field that is also a flag. `choices`, `least`, `above`, `most` and `below` bound its value,
    and config.py explains `free`. In --help, `group` opens a section and `common` comes first."""
    return field(default=default, metadata={"help": help, "least": 0, "below": math.inf} | details)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_values(flags: Any, kind: Any = None) -> dict[str, Any]:
    """The fields of a dataclass that are flags; with `kind`, only those that it has too."""
    return {f.name: getattr(flags, f.name) for f in fields(kind or flags) if f.metadata}


@dataclass(frozen=True)
class Flags:
    """A dataclass of flags, which checks their bounds."""

    def __post_init__(self) -> None:
        for f in fields(self):
            if isinstance(getattr(self, f.name), list):  # as argparse and JSON give it
                object.__setattr__(self, f.name, tuple(getattr(self, f.name)))
            given = getattr(self, f.name)
            for value in given if isinstance(given, tuple) else [given]:
                if problem := _out_of_bounds(value, f.metadata):
                    raise UserError(f"{flag_name(f.name)} must be {problem}, not {value}")


def _out_of_bounds(value: Any, details: Mapping[str, Any]) -> str:
    if value not in details.get("choices", [value]):
        return "one of " + ", ".join(map(str, details["choices"]))
    for key, (words, holds) in _BOUNDS.items():
        if key in details and isinstance(value, int | float) and not holds(value, details[key]):
            return f"{words} {details[key]}"
    return ""


def sections(kind: Any) -> dict[str, list[Field[Any]]]:
    """A dataclass's flags, under the titles that --help gives them."""
    found, title = defaultdict(list), "options"
    for f in fields(kind):
        if f.metadata:
            title = f.metadata.get("group", title)
            found[title].append(f)
    return found


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None = None, **options: Any) -> None:
        first_paragraph = (description or "").split("\n\n")[0]
        if (script := Path(sys.argv[0])).name == "__main__.py":
            options.setdefault("prog", f"python -m recipes.{script.parent.name}")
        super().__init__(description=first_paragraph, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """--batch_size is read as --batch-size, and an unknown flag is told the nearest one."""
        words = [
            re.sub(r"^--[\w-]+(?==|$)", lambda name: name[0].replace("_", "-"), word)
            for word in (sys.argv[1:] if args is None else args)
        ]
        parsed, unknown = self.parse_known_args(words, namespace)
        if unknown:
            name = unknown[0].partition("=")[0]
            nearest = get_close_matches(_NANOGPT.get(name, name), self._option_string_actions, n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return parsed

    def add_flags(self, kind: Any, presets: Collection[str] = ()) -> None:
        """A flag for each field of a dataclass. Flags that are not given stay out of the result."""
        types = get_type_hints(kind)
        common = self.add_argument_group("what most runs need")
        for title, section in sections(kind).items():
            group = self.add_argument_group(title)
            for f in section:
                help = f.metadata["help"].replace("%", "%%")
                if f.name == "preset" and presets:
                    help += f": {', '.join(presets)} (default: {next(iter(presets))})"
                elif f.default and "(default:" not in help:
                    shown = f.default if isinstance(f.default, tuple) else [f.default]
                    help += f" (default: {' '.join(map(str, shown))})"
                options = _how_to_parse(types[f.name], f.metadata.get("choices"))
                add = (common if "common" in f.metadata else group).add_argument
                add(flag_name(f.name), default=argparse.SUPPRESS, help=help, **options)


def _how_to_parse(annotation: Any, choices: Any) -> dict[str, Any]:
    if type(None) in get_args(annotation):  # as in `int | None`
        annotation = get_args(annotation)[0]
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(annotation) is tuple:
        item, rest = get_args(annotation)
        return {"type": item, "nargs": "+" if rest is Ellipsis else 2, "metavar": "X"}
    metavar = None if choices else {int: "N", float: "X"}.get(annotation)
    return {"type": annotation, "choices": choices, "metavar": metavar}


def given_flags(args: argparse.Namespace, kind: Any) -> dict[str, Any]:
    """The flags of one dataclass that the command line gave."""
    return {f.name: getattr(args, f.name) for f in fields(kind) if f.name in args}
