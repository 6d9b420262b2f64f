"""Command-line flags, made from the fields of a dataclass."""

import argparse
import sys
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from config import flag_name
from support.console import warn


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None = None, **options: Any) -> None:
        first_paragraph = (description or "").split("\n\n")[0]
        if (script := Path(sys.argv[0])).name == "__main__.py":
            options.setdefault("prog", f"python -m recipes.{script.parent.name}")
        super().__init__(description=first_paragraph, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")

    def changed(self, args: argparse.Namespace) -> set[str]:
        """The flags that are not at their defaults."""
        return {name for name, value in vars(args).items() if value != self.get_default(name)}

    def add_flags(self, kind: Any, presets: Collection[str] = ()) -> None:
        """A flag for each field of a dataclass. Flags that are not given stay out of the result."""
        types, group = get_type_hints(kind), self.add_argument_group()
        own_first = sorted(fields(kind), key=lambda f: f.name not in kind.__annotations__)
        for f in filter(lambda f: f.metadata, own_first):
            if "group" in f.metadata:
                group = self.add_argument_group(f.metadata["group"])
            help, annotation = f.metadata["help"], types[f.name]
            if f.default is None:  # `int | None`, left open
                annotation = get_args(annotation)[0]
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
            elif f.default and "(default:" not in help and not f.metadata.get("by_preset"):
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


def warn_unused(given: Collection[str], when: str, *names: str) -> None:
    for name in names:
        if name in given:
            warn(f"{flag_name(name)} does nothing {when}")
