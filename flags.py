"""Command-line flags, made from the fields of a dataclass."""

import argparse
import math
from collections.abc import Collection
from dataclasses import field, fields
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from errors import UserError


def flag(default: Any, help: str, **details: Any) -> Any:
    """A field that is also a flag. Details: `group` opens a section of --help; `choices`, `least`,
    `above`, `most` and `below` bound the value; `derived` hides a default that a rule replaces."""
    return field(default=default, metadata={"help": help, **details})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_values(settings: Any, kind: Any = None) -> dict[str, Any]:
    """The fields of a dataclass that are flags; with `kind`, only those that it has too."""
    return {f.name: getattr(settings, f.name) for f in fields(kind or settings) if f.metadata}


def check_flags(settings: Any) -> None:
    """Numbers are finite and not negative, and everything is within its field's bounds."""
    for f in fields(settings):
        bounds, given = {"least": 0, **f.metadata}, getattr(settings, f.name)
        for value in given if isinstance(given, tuple) else [given]:
            problem = ""
            if value not in bounds.get("choices", [value]):
                problem = "one of " + ", ".join(map(str, bounds["choices"]))
            elif not isinstance(value, int | float):
                continue
            elif not math.isfinite(value) or value < bounds["least"]:
                problem = f"a number of at least {bounds['least']}"
            elif value <= bounds.get("above", -math.inf):
                problem = f"above {bounds['above']}"
            elif value >= bounds.get("below", math.inf):
                problem = f"below {bounds['below']}"
            elif value > bounds.get("most", math.inf):
                problem = f"at most {bounds['most']}"
            if problem:
                raise UserError(f"{flag_name(f.name)} must be {problem}, not {value}")


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None = None, **options: Any) -> None:
        first_paragraph = (description or "").split("\n\n")[0]
        super().__init__(description=first_paragraph, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")

    def add_flags(self, kind: Any, presets: Collection[str] = ()) -> None:
        """A flag for each field of a dataclass. Flags that are not given stay out of the result."""
        types, group = get_type_hints(kind), self.add_argument_group()
        own_first = sorted(fields(kind), key=lambda f: f.name not in kind.__annotations__)
        for f in filter(lambda f: f.metadata, own_first):
            if "group" in f.metadata:
                group = self.add_argument_group(f.metadata["group"])
            help, annotation = f.metadata["help"], types[f.name]
            options: dict[str, Any] = {"type": annotation, "choices": f.metadata.get("choices")}
            if annotation is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif get_origin(annotation) is tuple:
                item, rest = get_args(annotation)
                options = {"type": item, "nargs": "+" if rest is Ellipsis else 2, "metavar": "X"}
            elif not options["choices"]:
                options["metavar"] = {int: "N", float: "X"}.get(annotation)
            if f.name == "preset" and presets:
                help += f": {', '.join(presets)} (default: {next(iter(presets))})"
            elif f.default and not f.metadata.get("derived"):
                shown = f.default if isinstance(f.default, tuple) else [f.default]
                help += f" (default: {' '.join(map(str, shown))})"
            group.add_argument(
                flag_name(f.name),
                default=argparse.SUPPRESS,
                help=help.replace("%", "%%"),
                **options,
            )


def given_flags(args: argparse.Namespace, kind: Any) -> dict[str, Any]:
    """The flags of one dataclass that the command line gave."""
    given = {f.name: getattr(args, f.name) for f in fields(kind) if hasattr(args, f.name)}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
