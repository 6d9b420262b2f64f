"""Conversations and prompts as they are published: OpenAI's, ShareGPT's, Alpaca's and Dolly's."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from config import Reading
from errors import UserError
from formats.chat import Turn
from ingest import tables, textfiles
from ingest.tables import are_turns, fields_of, lowered, nested
from ingest.textfiles import OtherFields, Unusable
from support.console import Skipped
from tokenizer import END_OF_TEXT

_LISTS = ("messages", "conversations", "conversation")
ANSWERS = ("output", "response")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation"], "tool"),
}
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
BEYOND_TEXT = "rows with tool calls, pictures, video or sound"
NULL = "rows with null or NaN in a field that is needed"


def is_conversation(names: Collection[str], answered: bool = True) -> bool:
    instructs = "instruction" in names and (not answered or any(n in names for n in ANSWERS))
    return instructs or any(name in names for name in _LISTS)


def turns_of(given: dict[str, Any], where: str) -> list[Turn]:
    """From the fields that a row really has. An instruction's answer may be missing."""
    listed = next((name for name in _LISTS if nested(given.get(name)) is not None), None)
    if listed:
        turns = [_turn(message, where) for message in _list(given, listed, where)]
    elif has_turns(given):  # as TRL has them: only the completion's are learnt
        turns = [turn._replace(learnt=False) for turn in _side(given, "prompt", "user", where)]
        turns += _side(given, "completion", "assistant", where)
    elif "instruction" in given:
        turns = []
        for pair in _list(given, "history", where):
            if not isinstance(pair, list) or len(pair) != 2:
                raise UserError(f"{where}: history should list pairs of a question and an answer")
            turns += [Turn("user", _text(pair[0], where)), Turn("assistant", _text(pair[1], where))]
        parts = [_text(given.get(name, ""), where) for name in ("instruction", "input", "context")]
        turns.append(Turn("user", "\n\n".join(part for part in parts if part.strip())))
        if answers := [given[name] for name in ANSWERS if name in given]:
            turns.append(Turn("assistant", answer(answers[0], given, where)))
    else:
        raise Unusable(NULL)
    system = _text(given.get("system") or given.get("system_prompt") or "", where)
    if system and not any(turn.role == "system" for turn in turns):
        turns.insert(0, Turn("system", system))
    return turns


def has_turns(given: dict[str, Any]) -> bool:
    """Whether its prompt or its completion is a list of turns."""
    return any(are_turns(nested(given.get(name))) for name in ("prompt", "completion"))


def has_media(given: dict[str, Any]) -> bool:
    return any(nested(given[name]) for name in given.keys() & _MEDIA)


def is_false(value: Any) -> bool:
    """In JSON, or in a CSV file's cell."""
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def _side(given: dict[str, Any], name: str, role: str, where: str) -> list[Turn]:
    if are_turns(nested(given.get(name))):
        return [_turn(message, where) for message in _list(given, name, where)]
    return [_turn({"role": role, "content": given[name]}, where)] if name in given else []


def _list(given: dict[str, Any], name: str, where: str) -> list[Any]:
    if not isinstance(items := nested(given.get(name)) or [], list):
        raise UserError(f"{where}: {name} should be a list, in JSON")
    return items


def _turn(message: Any, where: str) -> Turn:
    given = fields_of(message)
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    calls_tool = given.get("tool_calls") or given.get("function_call") or role == "function_call"
    if calls_tool or has_media(given):
        raise Unusable(BEYOND_TEXT)
    if not isinstance(role, str) or not lowered(message).keys() & {"role", "value"}:
        raise OtherFields(f"{where}: a turn", given, "role and content, or from and value")
    if role.strip().lower() not in _ROLES:
        raise UserError(f"{where} has the role {role}; rename it to system, user or assistant")
    if content is None:
        raise Unusable(NULL)
    if isinstance(content, list):  # parts, as in [{"type": "text", "text": "Hi"}]
        parts = [fields_of(part).get("text") for part in content]
        if None in parts:
            raise Unusable(BEYOND_TEXT)
        content = "".join(_text(part, where) for part in parts)
    role = _ROLES[role.strip().lower()]
    text = answer(content, given, where) if role == "assistant" else _text(content, where)
    is_off = any(given.get(name) == 0 for name in ("weight", "train", "training"))  # or false
    return Turn(role, text, not is_off)


def answer(content: Any, given: dict[str, Any], where: str) -> str:
    text = without_end(_text(content, where))
    if text and (reasoning := _text(given.get("reasoning_content", ""), where).strip()):
        return f"<think>\n{reasoning}\n</think>\n\n{text}"
    return text


def without_end(text: str) -> str:
    """A row gets the end token anyway, so one that spells it out does not learn the letters."""
    return text.rstrip().removesuffix(END_OF_TEXT) if text.rstrip().endswith(END_OF_TEXT) else text


def _text(value: Any, where: str) -> str:
    """A number is an answer too."""
    return as_text(str(value) if type(value) in (int, float) else value, f"{where}: a turn")


def as_text(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{what} should be a string, not {type(text).__name__}")
    if text.isascii():
        return text
    # JSON can spell half of a surrogate pair, which no encoding can: that becomes U+FFFD.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


# A file of prompts to answer: one on each line, or one in each row of a table.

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
