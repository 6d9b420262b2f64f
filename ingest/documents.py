"""The three kinds of document, and which of them a table's row is."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from errors import UserError, summary


class Text(NamedTuple):
    blocks: Iterable[str]  # a long text need not be in memory at once


class Completion(NamedTuple):
    prompt: str
    completion: str
    condition: np.ndarray | None = None
    where: str = ""


class Ids(NamedTuple):
    ids: np.ndarray
    condition: np.ndarray | None = None
    where: str = ""


Document = Text | Completion | Ids


def fields_of(row: Any) -> dict[str, Any]:
    """The fields that a table's row really has, however their names were typed."""
    fields = row.items() if isinstance(row, dict) else []
    return {name.strip().lower(): value for name, value in fields if value is not None}


def from_row(row: Any, where: str, text_field: str) -> Document | None:
    """None for a row that holds nothing to learn from."""
    if isinstance(row, list):
        raise UserError(f"{where} is a JSON array; save it as JSONL, with one object on each line")
    if not isinstance(row, dict):
        raise UserError(f'{where} should be an object, such as {{"{text_field}": "..."}}')
    names = {name.strip().lower() for name in row}
    given = fields_of(row)
    text_field = text_field.lower()
    condition = None
    if "encoder_hidden_states" in given:
        condition = as_condition(given["encoder_hidden_states"], f"{where}: encoder_hidden_states")

    if text_field == "text":  # a field that the user names wins over these
        if "input_ids" in given:
            ids = _ids(given["input_ids"], given.get("attention_mask"), where)
            return Ids(ids, condition, where) if len(ids) > 1 else None
        if "completion" in given and "prompt" in names:
            prompt, completion = (_text(given, name, where) for name in ("prompt", "completion"))
            return (
                Completion(prompt, completion, condition, where) if prompt or completion else None
            )
    if text := _text(given, text_field, where):
        return Text([text]) if condition is None else Completion("", text, condition, where)
    kinds = {text_field}, {"input_ids"}, {"prompt", "completion"}
    if not row or any(kind <= names for kind in kinds):
        return None
    raise UserError(
        f"{where} has the fields {', '.join(row)}, but needs {text_field}, or prompt and "
        "completion, or input_ids; --text-field names another field for the text"
    )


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


def _text(given: dict[str, Any], name: str, where: str) -> str:
    text = given.get(name, "")
    if not isinstance(text, str):
        raise UserError(f"{where}: {name} should be a string, not {type(text).__name__}")
    if text.isascii():
        return text
    # JSON can spell half of a surrogate pair, which no encoding can: that becomes U+FFFD.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _ids(ids: Any, mask: Any, where: str) -> np.ndarray:
    if not isinstance(ids, list) or not all(type(id) is int and 0 <= id < 2**32 for id in ids):
        raise UserError(f"{where}: input_ids should be a list of token ids")
    if mask is None:
        return np.array(ids, np.int64)
    if not isinstance(mask, list) or len(mask) != len(ids) or any(m not in (0, 1) for m in mask):
        raise UserError(f"{where}: attention_mask should hold a 0 or a 1 for each of the input_ids")
    return np.array(ids, np.int64)[np.array(mask, bool)]
