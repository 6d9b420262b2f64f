"""The four kinds of document, and which of them a table's row is."""

from collections.abc import Collection, Iterable
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config import Reading
from errors import UserError, summary
from hf.chat import Turn
from ingest.conversations import NULL, Unusable, as_text, is_conversation, turns_of
from ingest.tables import fields_of, lowered, nested


class Text(NamedTuple):
    blocks: Iterable[str]  # a long text need not be in memory at once


class Completion(NamedTuple):
    prompt: str
    completion: str
    condition: np.ndarray | None = None
    where: str = ""


class Conversation(NamedTuple):
    turns: list[Turn]
    condition: np.ndarray | None = None
    where: str = ""


class Ids(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray
    condition: np.ndarray | None = None
    where: str = ""


Row = Completion | Conversation | Ids  # each becomes an example of its own
Document = Text | Row
_EMPTY = "empty rows"


def has_our_fields(reading: Reading, names: Collection[str]) -> bool:
    if reading.text_field.lower() in names or reading.text_field != "text":
        return reading.text_field.lower() in names
    return "input_ids" in names or {"prompt", "completion"} <= {*names} or is_conversation(names)


def from_row(row: Any, where: str, reading: Reading) -> Document:
    """Raises Unusable for a row that holds nothing to learn from."""
    field, names, given = reading.text_field.lower(), lowered(row), fields_of(row)
    if row is None or row == {}:
        raise Unusable(_EMPTY)
    if not isinstance(row, dict):
        raise UserError(f'{where} should be an object, such as {{"{field}": "..."}}')
    if not has_our_fields(reading, names):
        texts = [name for name in row if isinstance(row[name], str) and "role" not in names]
        longest = max(texts, key=lambda name: len(row[name]), default="")
        hint = f"; rename them, or learn one alone, as with --text-field {longest}" * bool(texts)
        kinds = ", or prompt and completion, or messages, or instruction and output, or input_ids"
        needs = field + kinds * (reading.text_field == "text")
        raise UserError(f"{where} has the fields {', '.join(row)}, but needs {needs}{hint}")
    condition = None
    if (vectors := nested(given.get("encoder_hidden_states"))) is not None:
        condition = as_condition(vectors, f"{where}: encoder_hidden_states")

    if reading.text_field == "text":  # another field that the user names wins over these
        if nested(given.get("input_ids")) is not None:
            return Ids(*_ids(given, where), condition, where)
        if {"prompt", "completion"} <= given.keys():
            pair = [as_text(given[n], f"{where}: {n}") for n in ("prompt", "completion")]
            if not any(pair):
                raise Unusable(_EMPTY)
            return Completion(pair[0], pair[1], condition, where)
        # Alpaca also has each row spelled out as text, which runs under rules 1 took.
        as_spelled = field in given and (reading.names_field or reading.rules == 1)
        if is_conversation(given) and not as_spelled:
            return Conversation(_answered(turns_of(given, where)), condition, where)
    if field not in given:
        raise Unusable(NULL)
    if not (text := as_text(given[field], f"{where}: {field}")):
        raise Unusable(_EMPTY)
    return Text([text]) if condition is None else Completion("", text, condition, where)


def _answered(turns: list[Turn]) -> list[Turn]:
    """Up to the last answer: nothing is learnt from what follows it."""
    answers = [n for n, t in enumerate(turns) if t.role == "assistant" and t.learnt and t.content]
    if not answers:
        raise Unusable("conversations without an answer")
    return turns[: answers[-1] + 1]


def as_condition(value: Any, where: str) -> np.ndarray:
    """A vector or a matrix, as the float16 matrix (n, width) that is stored."""
    try:
        with np.errstate(over="ignore"):
            condition = np.atleast_2d(np.asarray(value, np.float16))
    except (TypeError, ValueError):
        condition = np.empty(0, np.float16)
    if condition.ndim != 2 or not condition.size or np.isscalar(value):
        raise UserError(f"{where} should be a vector or a matrix of numbers")
    if not np.isfinite(condition).all():
        raise UserError(f"{where} holds a NaN, an infinity or a number beyond float16's 65504")
    return condition


def load_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise UserError(f"{path} is not a .npy file of numbers: {summary(error)}") from error


def _ids(given: dict[str, Any], where: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids that the mask shows, and which of them are targets."""
    ids, mask, labels = (nested(given.get(n)) for n in ("input_ids", "attention_mask", "labels"))
    if not isinstance(ids, list) or not all(type(id) is int and 0 <= id < 2**32 for id in ids):
        raise UserError(f"{where}: input_ids should be a list of token ids")
    mask = [1] * len(ids) if mask is None else mask
    if not isinstance(mask, list) or len(mask) != len(ids) or any(m not in (0, 1) for m in mask):
        raise UserError(f"{where}: attention_mask should hold a 0 or a 1 for each of the input_ids")
    if isinstance(labels, str) and labels.lstrip().startswith("["):
        raise UserError(f"{where}: labels should be a list in JSON, with commas")
    shown = np.array(mask, bool)
    is_target = np.ones(shown.sum(), bool)
    if isinstance(labels, list):  # a single label is a classifier's
        pairs = zip(compress(ids, mask), compress(labels, mask), strict=True)
        if len(labels) != len(ids) or any(label not in (id, -100) for id, label in pairs):
            raise UserError(f"{where}: labels should repeat the input_ids, unshifted, or be -100")
        is_target = np.array([label != -100 for label in compress(labels, mask)], bool)
    is_target[:1] = False
    if not is_target.any():
        raise Unusable("rows without a target" if len(is_target) > 1 else _EMPTY)
    return np.array(ids, np.int64)[shown], is_target
