"""A file of prompts to answer: one on each line, or one in each row of a table."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from config import Reading
from errors import UserError
from hf.chat import Turn
from ingest import tables, textfiles
from ingest.conversations import as_text, has_turns, is_conversation, turns_of
from ingest.textfiles import Unusable
from support.console import Skipped

Prompt = str | list[Turn]


def _usable(names: Collection[str]) -> bool:
    return "prompt" in names or "text" in names or is_conversation(names, answered=False)


def read_prompts(path: Path, reading: Reading) -> Iterator[tuple[dict[str, Any], Prompt]]:
    """Each row with its prompt. A conversation's last answer is left out, for the model to give."""
    if not path.exists():
        raise UserError(f"{path}: no such file")
    rows: tables.Rows = tables.rows(path, reading, _usable, "prompt, text, messages or instruction")
    if not textfiles.is_table(path) and not tables.holds(path, reading, _usable):
        rows = ((at, {"prompt": line.rstrip("\n")}) for at, line in textfiles.lines(path, "utf-8"))
    skipped, found = Skipped(), False
    for where, row in rows:
        try:
            yield row, _prompt(row, where)
            found = True
        except Unusable as reason:
            skipped.add(str(reason), where)
    skipped.report()
    if not found:
        raise UserError(f"found no prompt in {path}")


def _prompt(row: Any, where: str) -> Prompt:
    if not _usable(tables.lowered(row)):
        raise UserError(f"{where} needs the field prompt, text, messages or instruction")
    given = tables.fields_of(row)
    if is_conversation(given, answered=False) or has_turns(given):
        turns = turns_of(given, where)
        while turns and turns[-1].role == "assistant":
            turns.pop()
        if turns:
            return turns
    if (text := given.get("prompt", given.get("text"))) is None:
        raise Unusable("rows without a prompt")
    return as_text(text, f"{where}: the prompt")
