"""Conversations as they are published: OpenAI's, ShareGPT's, Alpaca's and Dolly's."""

from collections.abc import Collection
from typing import Any

from errors import UserError
from hf.chat import Turn
from ingest.sources import Unusable
from ingest.tables import fields_of, nested

_LISTS = ("messages", "conversations", "conversation")
ANSWERS = ("output", "response")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation"], "tool"),
}
_BEYOND_TEXT = "conversations with tool calls, pictures or sound"
NULL = "rows with null in a field that is needed"


def is_conversation(names: Collection[str], answered: bool = True) -> bool:
    instructs = "instruction" in names and (not answered or any(n in names for n in ANSWERS))
    return instructs or any(name in names for name in _LISTS)


def turns_of(given: dict[str, Any], where: str) -> list[Turn]:
    """From the fields that a row really has. An instruction's answer may be missing."""
    listed = next((name for name in _LISTS if nested(given.get(name)) is not None), None)
    if listed:
        turns = [_turn(message, where) for message in _list(given, listed, where)]
    elif "instruction" in given:
        turns = []
        for pair in _list(given, "history", where):
            if not isinstance(pair, list) or len(pair) != 2:
                raise UserError(f"{where}: history should list pairs of a question and an answer")
            turns += [Turn("user", _text(pair[0], where)), Turn("assistant", _text(pair[1], where))]
        parts = [_text(given.get(name, ""), where) for name in ("instruction", "input", "context")]
        turns.append(Turn("user", "\n\n".join(part for part in parts if part.strip())))
        turns += [Turn("assistant", _text(given[n], where)) for n in ANSWERS if n in given][:1]
    else:
        raise Unusable(NULL)
    system = _text(given.get("system") or given.get("system_prompt") or "", where)
    if system and not any(turn.role == "system" for turn in turns):
        turns.insert(0, Turn("system", system))
    return turns


def _list(given: dict[str, Any], name: str, where: str) -> list[Any]:
    if not isinstance(items := nested(given.get(name)) or [], list):
        raise UserError(f"{where}: {name} should be a list, in JSON")
    return items


def _turn(message: Any, where: str) -> Turn:
    given = fields_of(message)
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    if given.get("tool_calls") or given.get("function_call") or role == "function_call":
        raise Unusable(_BEYOND_TEXT)
    if not isinstance(role, str):
        raise UserError(f"{where}: each turn needs role and content, or from and value")
    if role.strip().lower() not in _ROLES:
        raise UserError(f"{where} has the role {role}; rename it to system, user or assistant")
    if content is None:
        raise Unusable(NULL)
    if isinstance(content, list):  # parts, as in [{"type": "text", "text": "Hi"}]
        parts = [fields_of(part).get("text") for part in content]
        if None in parts:
            raise Unusable(_BEYOND_TEXT)
        content = "".join(_text(part, where) for part in parts)
    return Turn(_ROLES[role.strip().lower()], _text(content, where), given.get("weight") != 0)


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
