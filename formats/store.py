"""A prepared corpus on disk: flat arrays, appended to once and then read in slices.

    prepared.json    the format's version, the tokens' dtype, the arrays' counts, the fingerprints
    tokenizer*.json  the tokenizer
    tokens.bin       all plain text as one stream: end document end document ... end
    documents.bin    int64 pairs: a document's end in the stream, and its length in characters
    row_tokens.bin   the rows: examples that stand alone, such as a prompt with its completion
    rows.bin         int64 triples: a row's end, its first target, and its condition's end
    conditions.bin   the conditions' vectors, in float16
    gaps.bin         int64 pairs, if any: the edges of runs of non-targets after a first target
    *_hashes.bin     uint64: the hash of each document's text, and of each row's (from format 3)
    passages.bin     uint64 triples: each passage's end, length and hash (from format 4)
    val/, test/      the same again, for validation data and for all else that is held out

Numbers are little-endian. Tokens are uint16, or uint32 in a vocabulary of over 65,536. The two
indices open with an entry of zeros, so item i lies between entries i and i + 1.
"""

from __future__ import annotations

import math
import shutil
import signal
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data import (
    Dataset,
    Example,
    FileArray,
    Joined,
    Notes,
    Stream,
    Windows,
    token_dtype,
    write_array,
)
from errors import UserError
from formats.splitting import VAL_TOKENS, hash_of, held_out, passages
from formats.vocabulary import load_tokenizer, save_tokenizer
from support.console import Skipped, warn
from support.files import check_format, digest, digest_files, flush, read_json, write_json
from support.signals import on_stop
from tokenizer import Tokenizer

FORMAT = 4
META = "prepared.json"
PROGRESS = "progress.json"  # in a draft, from which an interrupted job can go on
_COMMITTED = "counts", "sizes", "width", "completions", "chat"
CUT_SHORT = 2**64 - 1  # stands for the hash of a document that --max-tokens ends
_CONTENT = ["tokens", "documents", "row_tokens", "rows", "conditions", "gaps"]
ARRAYS = [*_CONTENT, "document_hashes", "row_hashes"]


def fill_folder(draft: Path, folder: Path, write: Callable[[Path], None]) -> None:
    """Let `write` fill a draft, which becomes the folder once it is whole."""
    written = False
    try:
        with on_stop(signal.default_int_handler):  # as Ctrl-C does, so that the draft is deleted
            write(draft)
        flush(draft)
        written = True
        if folder.exists():  # it counts as prepared once its description is there
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == META):
                entry.rename(folder / entry.name)
            draft.rmdir()
        else:
            draft.rename(folder)
    except OSError as error:
        kept = f"; the finished files are in {draft}" if written else ""
        raise UserError(f"cannot prepare {folder}: {error}{kept}") from error
    finally:
        if not written:
            discard(draft)


def discard(draft: Path) -> None:
    if not any(draft.rglob(PROGRESS)):
        shutil.rmtree(draft, ignore_errors=True)


class Entry(NamedTuple):
    """A row as it is written."""

    ids: np.ndarray
    targets: int | np.ndarray  # a mask, or the place of the first target if all later ids are too
    condition: Any  # a matrix (n, width), or None
    where: str
    hash: int = 0  # it decides the row's split; 0 stands for the hash of the ids


def check_ids(ids: np.ndarray, tokenizer: Tokenizer, where: str) -> None:
    if ids.max() >= len(tokenizer):
        raise UserError(
            f"{where} has the id {ids.max()}, but the tokenizer has {len(tokenizer)} "
            "tokens; give the --tokenizer that made these ids"
        )


class Writer:
    """Appends to the arrays in `folder`, from the last `commit` if one was made there."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.tokenizer = folder, tokenizer
        self.dtype = token_dtype(tokenizer)
        self.place: Any = None  # in the sources: all before it is written
        self.counts = dict.fromkeys(ARRAYS, 0)  # each array's entries
        self.sizes = self.counts.copy()  # and its bytes
        self.width: int | None = None  # of conditions: 0 for none, None before any document
        self.completions = 0
        self.chat = False
        if (folder / PROGRESS).exists():
            vars(self).update(read_json(folder / PROGRESS))
        self._files = {name: (folder / f"{name}.bin").open("ab") for name in ARRAYS}
        for name, file in self._files.items():
            file.truncate(self.sizes[name])
        if not self.counts["rows"]:
            self._append("documents", [(0, 0)])
            self._append("rows", [(0, 0, 0)])

    @property
    def n_tokens(self) -> int:
        return self.counts["tokens"] + self.counts["row_tokens"]

    def add_text(self, ids: np.ndarray, ends: Sequence[tuple[int, int, int]]) -> None:
        """More of the stream. For documents that end: their place in `ids`, characters and hash."""
        self._check_width(0, "a document of plain text")
        index = np.array(ends, "<u8").reshape(-1, 3)
        index[:, 0] += self.counts["tokens"]
        self._append("tokens", ids, self.dtype)
        self._append("documents", index[:, :2])
        self._append("document_hashes", index[:, 2], "<u8")

    def add_row(self, *fields: Any) -> None:
        """One row, given by the fields of an `Entry`."""
        self.add_rows([Entry(*fields)])

    def add_rows(self, rows: Sequence[Entry]) -> None:
        """Many rows, with one write to each array."""
        if not rows:
            return
        index = []
        end = self.counts["row_tokens"]
        end_vector = self.counts["conditions"]
        for ids, targets, condition, where, _ in rows:
            check_ids(ids, self.tokenizer, where)
            n_vectors, width = (0, 0) if condition is None else condition.shape
            self._check_width(width, where)
            if isinstance(targets, np.ndarray):
                self._append("gaps", end + find_gaps(targets))
                targets = int(targets.argmax())
            end += len(ids)
            end_vector += n_vectors
            index.append((end, targets, end_vector))
        # A row on its own may be millions of ids long, so it is not copied.
        ids = np.concatenate([row.ids for row in rows]) if rows[1:] else rows[0].ids
        self._append("row_tokens", ids, self.dtype)
        if self.width:
            self._append("conditions", np.concatenate([row.condition for row in rows]), "<f2")
        self._append("rows", index)
        hashes = [row.hash or hash_of(row.ids.tobytes()) for row in rows]
        self._append("row_hashes", hashes, "<u8")

    def commit(self, place: Any) -> None:
        """Note that all before `place` in the sources is written."""
        for file in self._files.values():
            file.flush()
        state = {name: getattr(self, name) for name in _COMMITTED}
        write_json(self.folder / PROGRESS, state | {"place": place})

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def finish(self, **more: Any) -> None:
        self.close()
        save_tokenizer(self.tokenizer, self.folder)
        tokens = FileArray.open(self.folder / "tokens.bin", self.dtype)
        documents = np.fromfile(self.folder / "documents.bin", "<i8").reshape(-1, 2)
        hashes = np.fromfile(self.folder / "document_hashes.bin", "<u8")
        found = passages(tokens, documents, hashes, self.tokenizer)
        found.tofile(self.folder / "passages.bin")
        self.counts["passages"] = len(found)
        if not self.counts["gaps"]:
            del self.counts["gaps"]
            (self.folder / "gaps.bin").unlink()
        meta = {
            "format": FORMAT,
            "dtype": self.dtype.str,
            "counts": self.counts,
            "condition_width": self.width or 0,
            "completions": self.completions,
            "tokenizer": self.tokenizer.fingerprint,
            "fingerprint": _fingerprint(self.folder, self.counts),
            "notes": {"chat": True} if self.chat else {"moves_space": self.completions > 0},
        }
        write_json(self.folder / META, meta | more)
        (self.folder / PROGRESS).unlink(missing_ok=True)

    def _append(self, name: str, entries: Any, dtype: Any = "<i8") -> None:
        array = np.asarray(entries, dtype)
        write_array(self._files[name], array)
        self.counts[name] += len(array)
        self.sizes[name] += array.nbytes

    def _check_width(self, width: int, where: str) -> None:
        if self.width not in (None, width):
            raise UserError(
                f"{where} has a condition of width {width}, but the rows before it have "
                f"{self.width} (0 is none)"
            )
        self.width = width


@dataclass(frozen=True)
class Rows:
    """Some of a corpus's stand-alone examples, each cut at the context."""

    tokens: np.ndarray = field(default_factory=lambda: np.empty(0))
    index: np.ndarray = field(default_factory=lambda: np.zeros((1, 3), np.int64))
    conditions: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    numbers: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    gaps: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    context: int = 2**62

    def __len__(self) -> int:
        return len(self.numbers)

    def examples(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> list[Example]:
        found = []
        for number in self.numbers[indices]:
            start, _, first_vector = self.index[number]
            end, first_target, end_vector = self.index[number + 1]
            ids = self.tokens[start:end][: self.context + 1]
            condition = np.asarray(self.conditions[first_vector:end_vector])
            found.append(Example.of(ids, first_target, condition if len(self.conditions) else None))
            if len(self.gaps):  # inside a gap, an odd number of their edges has been passed
                passed = np.searchsorted(self.gaps, start + np.arange(len(ids)), "right")
                found[-1].is_target[passed % 2 == 1] = False
        return found

    def lengths(self) -> np.ndarray:
        return np.diff(self.index[:, 0])[self.numbers]

    def where(self, chosen: np.ndarray) -> Rows:
        return replace(self, numbers=self.numbers[chosen])


@dataclass(frozen=True)
class Corpus:
    name: str
    fingerprint: str
    text: Stream
    documents: np.ndarray = field(default_factory=lambda: np.zeros((1, 2), np.int64))
    rows: Rows = field(default_factory=Rows)
    shared_end: bool = True  # a document's end token is also the next one's start
    all_completions: bool = False
    has_ids: bool = False  # whether some rows were given as ids
    notes: Notes = field(default_factory=Notes)  # what made it, for the checkpoints
    val: Corpus | None = None  # validation data that came with it
    test: Corpus | None = None  # and whatever else its sources held out
    hashes: tuple[np.ndarray, np.ndarray] | None = None  # of all its documents, and all its rows
    passages: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.uint64))
    has_passages: bool = False  # an early folder has none, and formats/migrate.py splits it
    is_bin: bool = False  # token files from elsewhere, which know no documents
    held: list[int] | None = None  # of a validation part: the hashes that `split` made it of

    @staticmethod
    def open(folder: Path, tokenizer: Tokenizer, name: str = "") -> Corpus:
        meta = read_meta(folder)
        if meta["tokenizer"] != tokenizer.fingerprint:
            from formats import migrate

            if not migrate.same_ids(load_tokenizer(folder), tokenizer):
                raise UserError(
                    f"{folder} was prepared with another tokenizer; "
                    "prepare it again, with --tokenizer naming the model or the other data"
                )

        counts = meta["counts"]

        def array(name: str, dtype: str, *width: int) -> np.ndarray:
            if name not in counts:
                return np.empty((0, *width), dtype)
            path, shape = folder / f"{name}.bin", (counts[name], *width)
            if path.stat().st_size != math.prod(shape) * np.dtype(dtype).itemsize:
                raise damaged
            return FileArray.open(path, dtype, shape)

        damaged = UserError(f"{folder} is damaged or not whole; delete it and prepare it again")
        if _fingerprint(folder, counts) != meta["fingerprint"]:
            raise damaged
        val, test = (
            Corpus.open(side, tokenizer) if (side / META).is_file() else None
            for side in (folder / "val", folder / "test")
        )
        if meta.get("has_val") and not val:
            raise UserError(f"{folder} has lost its val/; restore that, or prepare it again")
        rows = Rows(
            array("row_tokens", meta["dtype"]),
            np.asarray(array("rows", "<i8", 3)),
            array("conditions", "<f2", meta["condition_width"]),
            np.arange(counts["rows"] - 1),
            np.asarray(array("gaps", "<i8")),
        )
        hashes = array("document_hashes", "<u8"), array("row_hashes", "<u8")
        return Corpus(
            name or str(folder),
            meta["fingerprint"],
            Stream([array("tokens", meta["dtype"])]),
            array("documents", "<i8", 2),
            rows,
            shared_end=tokenizer.start == tokenizer.end,
            all_completions=meta["completions"] == len(rows) and not counts["tokens"],
            has_ids=meta["completions"] < len(rows),
            notes=meta.get("notes", {}),
            val=val,
            test=test,
            hashes=hashes if "row_hashes" in counts else None,
            passages=array("passages", "<u8", 3),
            has_passages="passages" in counts,
        )

    def dataset(self, context: int, stride: int = 0, tail: bool = False) -> Dataset:
        no_room = self.rows.index[self.rows.numbers + 1, 1] > context
        rows = replace(self.rows.where(~no_room), context=context)
        if no_room.any():
            warn(
                f"{self.name}: left out {no_room.sum():,} of {len(no_room):,} rows, whose prompts "
                f"fill the context of {context}; a larger --context would keep them"
            )
        if cut := (rows.lengths() > context + 1).sum():
            warn(f"{self.name}: cut {cut:,} of {len(no_room):,} rows at the context of {context}")
        return Joined([Windows(self.text, context, stride, tail), rows])

    def capped(self, max_tokens: int) -> Corpus:
        """The first `max_tokens` tokens, if that is not 0."""
        if not max_tokens:
            return self
        text = Stream(self.text.slice(0, max_tokens))
        documents = np.asarray(self.documents[: max_tokens + 1])  # each has a token at least
        return replace(
            self,
            fingerprint=digest([self.fingerprint, max_tokens]),
            text=text,
            documents=documents[documents[:, 0] <= max_tokens],
            rows=self.rows.where(self.rows.lengths().cumsum() <= max_tokens - len(text)),
        )

    def n_tokens(self) -> int:
        return len(self.text) + int(self.rows.lengths().sum())

    def row_hashes(self) -> np.ndarray:
        """They are all 0 in a folder that has none."""
        if not self.hashes:
            return np.zeros(len(self.rows), np.uint64)
        return np.asarray(self.hashes[1])[self.rows.numbers]

    def whole_passages(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ends, sizes and hashes of those that --max-tokens has left."""
        found = np.asarray(self.passages)
        ends, sizes, hashes = found[found[:, 0] <= len(self.text)].T
        return ends.astype(int), sizes.astype(int), hashes

    def split(
        self, migrated: Collection[str] = (), held: list[int] | None = None
    ) -> tuple[Corpus, Corpus]:
        """Training and validation parts. They follow from the corpus alone, never from a seed,
        unless the hashes of the passages and rows to be `held` out are given."""
        if self.val:
            return self, self.val
        stops, sizes, hashes = self.whole_passages()
        ends, of_rows = np.append(0, stops), self.row_hashes()
        if held is None:
            is_held, is_held_row = held_out(hashes, sizes), held_out(of_rows, np.ones(len(of_rows)))
        else:
            is_held, is_held_row = (np.isin(h, np.array(held, "<u8")) for h in (hashes, of_rows))
        numbers = np.flatnonzero(is_held)
        fingerprint = digest([self.fingerprint, ends[numbers].tolist(), is_held_row.sum().item()])
        if held is None and self.is_bin:
            fingerprint = self.fingerprint
        elif held is None and (migrated or not self.has_passages):
            from formats import migrate

            ends, numbers, is_held_row, fingerprint = migrate.split(self, "by_position" in migrated)
        elif len(numbers) or not len(self.text):
            held = np.union1d(hashes[is_held], of_rows[is_held_row]).tolist()

        if len(numbers) or held is not None:
            edges = np.stack([ends[numbers], ends[numbers + 1]], axis=1).flatten()
            edges = np.maximum([0, *edges, len(self.text)], int(self.shared_end))
            spans = [self.text.slice(a, b) for a, b in pairwise(edges)]
            opening = self.text.slice(0, int(self.shared_end))
            train, val = (sum(spans[first::2], opening) for first in (0, 1))
        else:  # the last tenth
            cut = len(self.text) - min(len(self.text) // 10, VAL_TOKENS)
            train, val = self.text.slice(0, cut), self.text.slice(max(0, cut - 1), len(self.text))
        whole = replace(self, fingerprint=fingerprint)
        return (
            replace(whole, text=Stream(train), rows=self.rows.where(~is_held_row)),
            replace(whole, text=Stream(val), rows=self.rows.where(is_held_row), held=held),
        )


def read_meta(folder: Path) -> dict[str, Any]:
    meta = read_json(folder / META)
    if meta.get("format") not in range(1, FORMAT):
        check_format(meta, folder / META, FORMAT)
    return meta


def find_gaps(is_target: np.ndarray) -> np.ndarray:
    """After the first target, the places where targets stop and resume, in turn."""
    return np.flatnonzero(np.diff(is_target, prepend=False, append=True))[1:].astype("<i8")


def _fingerprint(folder: Path, counts: dict[str, int]) -> str:
    return digest_files(folder / f"{name}.bin" for name in _CONTENT if name in counts)


def report_skipped(folder: Path) -> None:
    """What was skipped when the folder was made."""
    meta, skipped = read_meta(folder), Skipped()
    skipped.counts.update(meta.get("skipped", {}))
    skipped.names = meta.get("names", {})
    skipped.report()
