"""A table's rows as documents: text, or examples that stand alone, such as a prompt's answer."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from config import Reading
from errors import UserError, need, summary
from formats import chat
from formats.chat import Turn
from formats.splitting import hash_of
from ingest import conversations, marks, sources, tables
from ingest.conversations import NULL, as_text, is_conversation, turns_of, without_end
from ingest.tables import fields_of, lowered, nested
from ingest.textfiles import Bookmark, OtherFields, Text, Unusable
from support.console import Skipped
from tokenizer import Tokenizer

MAX_ROW = 2**22  # characters or ids, in a row that is one example. No context is near as long.
_EMPTY = "empty rows"
_UNANSWERED = "rows without an answer"
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


@dataclass
class Row:
    """A row of token ids. The other kinds have texts, which become such."""

    where: str
    condition: np.ndarray | None
    content: Any
    has_text = False
    is_chat = False

    def __post_init__(self) -> None:
        if (length := self.length()) > MAX_ROW:
            raise UserError(f"{self.where} is over {MAX_ROW:,} characters or ids; shorten it")
        self.size = length if self.condition is None else length + self.condition.size

    @property
    def hash(self) -> int:
        content = self.spelled()
        return hash_of(content if self.condition is None else content + self.condition.tobytes())

    def spelled(self) -> bytes:
        return self.content[0].tobytes()

    def length(self) -> int:
        return len(self.content[0])

    def encode(self, tokenizer: Tokenizer) -> tuple[np.ndarray, int | np.ndarray]:
        """Its ids; and which are targets, or the place from which on all are."""
        return self.content


class Completion(Row):
    has_text = True

    def spelled(self) -> bytes:
        return json.dumps(self.content).encode()  # the prompt and its completion

    def length(self) -> int:
        return sum(map(len, self.content))

    def encode(self, tokenizer: Tokenizer) -> tuple[np.ndarray, int]:
        asked, answer = self.content
        asked, answer = tokenizer.without_start(asked), tokenizer.without_end(answer)
        prompt = tokenizer.reading_ends.encode_after("", asked)
        completion = tokenizer.reading_ends.encode_after(asked, answer)
        start, end = np.array([[tokenizer.start], [tokenizer.end]], completion.dtype)
        return np.concatenate([start, prompt, completion, end]), 1 + len(prompt)


class Conversation(Row):
    has_text = is_chat = True

    def spelled(self) -> bytes:
        turns = (f"{turn.role.capitalize()}:\n{turn.content}\n" for turn in self.content)
        return json.dumps(["".join(turns)]).encode()

    def length(self) -> int:
        return sum(len(turn.content) for turn in self.content)

    def encode(self, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
        example = chat.encode(self.content, tokenizer)
        return example.ids, example.is_target


def has_our_rows(path: Path, reading: Reading) -> bool:
    return tables.holds(path, reading, partial(has_our_fields, reading))


def read_table(path: Path, split: str, reading: Reading, skipped: Skipped) -> Iterator[Any]:
    usable = partial(has_our_fields, reading)
    rows = tables.rows(path, reading, usable, _needs(reading))
    return _documents(rows, split, reading, skipped)


def read_hub(source: str, reading: Reading, skipped: Skipped, bookmark: Any) -> Iterator[Any]:
    numbered = enumerate(_hub_rows(source, bookmark), 1)
    rows = ((f"{source} row {n}", tables.renamed(row, reading)) for n, row in numbered)
    split = marks.UNMARKED if sources.parse(source)[1] in ("", "train") else ""
    return _documents(rows, split, reading, skipped)


def _documents(rows: tables.Rows, split: str, reading: Reading, skipped: Skipped) -> Iterator[Any]:
    for where, row in marks.in_split(rows, split, skipped):
        try:
            yield row if isinstance(row, Bookmark) else from_row(row, where, reading)
        except Unusable as reason:
            skipped.add(str(reason), where)


def _hub_rows(source: str, bookmark: Any) -> Iterator[Any]:
    name, split = sources.parse(source)
    parts = name.removeprefix("hf:").split("/", 2)
    if len(parts) < 2:
        raise UserError(f"{source} should have the form hf:OWNER/NAME or hf:OWNER/NAME/CONFIG")
    datasets = need("datasets", "data")
    try:
        splits = datasets.load_dataset("/".join(parts[:2]), *parts[2:], streaming=True)
        stream = sources.choose_split(name, splits, split)
        if bookmark:
            stream.load_state_dict(bookmark)
        for number, row in enumerate(stream, 1):
            yield row
            if number % 1000 == 0:
                yield Bookmark(stream.state_dict())
    except UserError:
        raise
    except Exception as error:  # the network and the Hub fail in many ways; all mean the same here
        raise UserError(
            f"cannot read {source}: {summary(error)}; the same command goes on where this stopped"
        ) from error


def has_our_fields(reading: Reading, names: Collection[str]) -> bool:
    field = reading.text_field.lower() or "text"
    if field in names or field != "text":
        return field in names
    return "input_ids" in names or {"prompt", "completion"} <= {*names} or is_conversation(names)


def _needs(reading: Reading) -> str:
    others = ", or prompt and completion, or messages, or instruction and output, or input_ids"
    return reading.text_field or f"text{others}"


def from_row(row: Any, where: str, reading: Reading) -> Text | Row:
    """Raises Unusable for a row that holds nothing to learn from."""
    field, given = reading.text_field.lower() or "text", fields_of(row)
    if row is None or row == {}:
        raise Unusable(_EMPTY)
    if not isinstance(row, dict):
        raise UserError(f'{where} should be an object, such as {{"{field}": "..."}}')
    if not has_our_fields(reading, given) and not has_our_fields(reading, lowered(row)):
        raise OtherFields(where, row, _needs(reading))
    condition = None
    if (vectors := nested(given.get("encoder_hidden_states"))) is not None:
        condition = as_condition(vectors, f"{where}: encoder_hidden_states")

    if field == "text":  # another field that the user names wins over these
        if nested(given.get("input_ids")) is not None:
            return Row(where, condition, _ids(given, where))
        # Alpaca also has each row spelled out as text, which is taken only if it is named.
        as_spelled = field in given and reading.text_field
        if {"prompt", "completion"} <= given.keys() or (is_conversation(given) and not as_spelled):
            return _answered(given, where, condition)
    if field not in given:
        raise Unusable(NULL)
    if not (text := without_end(as_text(given[field], f"{where}: {field}"))):
        raise Unusable(_EMPTY)
    return Text.of(text) if condition is None else Completion(where, condition, ["", text])


def _answered(given: dict[str, Any], where: str, condition: np.ndarray | None) -> Row:
    """A prompt with its completion, or a conversation."""
    if conversations.is_false(given.get("label")):
        raise Unusable("rows whose answer has the label false")
    if condition is None and conversations.has_media(given):
        raise Unusable(conversations.BEYOND_TEXT)
    if {"prompt", "completion"} <= given.keys() and not conversations.has_turns(given):
        prompt = as_text(given["prompt"], f"{where}: prompt")
        completion = conversations.answer(given["completion"], given, where)
        if not completion:
            raise Unusable(_UNANSWERED)
        if prompt.endswith(" "):  # a word's token holds the space before it
            prompt, completion = prompt[:-1], " " + completion
        return Completion(where, condition, [prompt, completion])
    turns: list[Turn] = turns_of(given, where)
    answers = [n for n, t in enumerate(turns) if t.role == "assistant" and t.learnt and t.content]
    if not answers:
        raise Unusable(_UNANSWERED)
    return Conversation(where, condition, turns[: answers[-1] + 1])  # the rest teaches nothing


def as_condition(value: Any, where: str) -> np.ndarray:
    """A vector or a matrix, as the float16 matrix (n, width) that is stored."""
    try:
        with np.errstate(over="ignore"):
            # Arrow gives a matrix as an array of arrays.
            is_nested = getattr(value, "dtype", None) == "O"
            condition = np.atleast_2d(np.asarray([*value] if is_nested else value, np.float16))
    except (TypeError, ValueError):
        condition = np.empty(0, np.float16)
    if condition.ndim != 2 or not condition.size or np.isscalar(value):
        raise UserError(f"{where} should be a vector or a matrix of numbers")
    # Only NaNs and infinities have all exponent bits set. `np.isfinite` is slow in float16.
    if (condition.view(np.uint16) & 0x7C00).max() == 0x7C00:
        raise UserError(f"{where} holds a NaN, an infinity or a number beyond float16's 65504")
    return condition


def load_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise UserError(f"{path} is not a .npy file of numbers: {summary(error)}") from error


def _ids(given: dict[str, Any], where: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids that the mask shows, and which of them are targets."""
    ids, labels = nested(given["input_ids"]), nested(given.get("labels"))
    if not isinstance(ids, list) or not all(type(id) is int and 0 <= id < 2**32 for id in ids):
        raise UserError(f"{where}: input_ids should be a list of token ids")

    def mask(name: str) -> np.ndarray:
        if (marks := nested(given.get(name))) is None:
            return np.ones(len(ids), bool)
        is_binary = isinstance(marks, list) and marks.count(0) + marks.count(1) == len(marks)
        if not is_binary or len(marks) != len(ids):
            raise UserError(f"{where}: {name} should hold a 0 or a 1 for each of the input_ids")
        return np.array(marks, bool)

    if isinstance(labels, str) and labels.lstrip().startswith("["):
        raise UserError(f"{where}: labels should be a list in JSON, with commas")
    shown = mask("attention_mask")
    is_target = shown.copy()
    for name in given.keys() & _MASKS:
        is_target &= mask(name)
    if isinstance(labels, list):  # a single label is a classifier's
        pairs = compress(zip(ids, labels, strict=True), shown)
        if len(labels) != len(ids) or any(label not in (id, -100) for id, label in pairs):
            raise UserError(f"{where}: labels should repeat the input_ids, unshifted, or be -100")
        is_target &= np.array([label != -100 for label in labels], bool)
    is_target = is_target[shown]
    is_target[:1] = False
    if not is_target.any():
        raise Unusable("rows without a target" if len(is_target) > 1 else _EMPTY)
    return np.array(ids, np.int64)[shown], is_target
