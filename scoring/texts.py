"""The text that revisions are scored on, in each revision's own tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from checkpoint import Checkpoint
from config import Reading, flag_values, make_settings
from data import Dataset, Example, Joined, Stream, Windows
from errors import UserError
from ingest import fineweb, prepare, readers, sources, tables
from ingest.corpora import fingerprint, open_splits
from ingest.documents import Conversation, Ids
from ingest.store import META, Corpus, Rows
from ingest.text_files import suffix
from support.cache_folder import digest_files
from support.console import Skipped, say
from support.files import digest, read_versioned
from support.samples import fixed_sample, shuffled
from tokenizer import Tokenizer

_BYTES = Tokenizer.from_merges()
PASSAGE = 4096  # bytes: about one full window of GPT-2


class EvalText:
    def __init__(self, fingerprint: str, max_tokens: int, seed: int) -> None:
        self.fingerprint, self.max_tokens, self.seed = fingerprint, max_tokens, seed
        self.passages: int | None = None  # how many a sample of text has, once that is settled
        self._latest: tuple[object, tuple[Dataset, bool]] | None = None

    def dataset(
        self, loaded: Checkpoint, context: int, stride: int, start_token: bool
    ) -> tuple[Dataset, bool]:
        """The examples, and whether all of them are completions of prompts."""
        width = loaded.model.config.condition_width
        key = loaded.tokenizer.fingerprint, context, stride, width
        if self._latest is None or self._latest[0] != key:  # revisions seldom differ in these
            corpora = self.corpora(loaded.tokenizer)
            if not start_token:
                corpora = [corpus.without_start(loaded.tokenizer.start) for corpus in corpora]
            if wrong := {corpus.rows.conditions.shape[1] for corpus in corpora} - {width}:
                raise UserError(
                    f"the model takes conditions of width {width}, and the data's have {min(wrong)}"
                )
            dataset: Dataset = Joined([c.dataset(context, stride, tail=True) for c in corpora])
            if self.max_tokens and self.passages is None:
                # Overlapping windows read far more tokens than they score.
                count = (lambda example: int(example.is_target.sum())) if stride else len
                dataset = fixed_sample(dataset, self.max_tokens, self.seed, count)
            if not len(dataset):
                raise UserError("there is nothing to score; raise --context or --max-tokens")
            self._latest = key, (dataset, all(corpus.all_completions for corpus in corpora))
        return self._latest[1]

    def corpora(self, tokenizer: Tokenizer) -> list[Corpus]:
        raise NotImplementedError


class RunValidation(EvalText):
    """All that a run held out, found again from its settings."""

    def __init__(self, model: str, max_tokens: int, seed: int) -> None:
        runs = [
            f for f in (Path(model), Path(model).absolute().parent) if (f / "run.json").exists()
        ]
        if not runs or not Path(model).exists():
            raise UserError(f"{model} is not a run with validation data of its own; give --data")
        described = read_versioned(runs[0] / "run.json")
        super().__init__(described["data"]["fingerprint"], max_tokens, seed)
        wanted = ["data", "val", "weights", "fineweb_shards", *flag_values(Reading())]
        stored = {name: value for name, value in described["settings"].items() if name in wanted}
        settings = make_settings(rules=described.get("rules", 1), **stored)
        self.settings = replace(settings, from_flags=frozenset(described["flags"]))

    def corpora(self, tokenizer: Tokenizer) -> list[Corpus]:
        train, val = open_splits(self.settings, tokenizer)
        if fingerprint(train, val) != self.fingerprint:
            raise UserError("the run's data has changed since it was trained; give --data")
        return val


class Sources(EvalText):
    """`--data`. A sample of it is drawn as text, so that every tokenizer is given the same."""

    def __init__(self, names: Sequence[str], reading: Reading, seed: int) -> None:
        own = Reading(**flag_values(reading, Reading), from_field=reading.from_field)
        self.reading = replace(own, max_tokens=0)
        self.names = [self._split_to_score(name) for name in names]
        whole = [[self._content(name) for name in self.names], self.reading.key()]
        whole += ["as rows"] * any(map(self._was_misread, self.names))
        super().__init__(digest(whole), reading.max_tokens, seed)

    def _split_to_score(self, name: str) -> str:
        if prepare.is_tokenized(name):
            return name
        if split := sources.held_out(name, self.reading, ["test", *sources.VALIDATION]):
            say(f"{name} has several splits; scoring {split}")
        return split or name

    def _was_misread(self, name: str) -> bool:
        """Under rules 1, whose scores of the same files must not be taken for ours."""
        if name.startswith("hf:") or prepare.is_tokenized(name):
            return False
        first, named = self._first(name), sources.is_file(name)
        if isinstance(first, Ids):
            return not first.is_target[1:].all()
        paths = sources.find(name, self.reading, Skipped())
        others = [p for p in paths if p.is_file() and suffix(p) not in tables.ALWAYS]
        others = [] if named and suffix(paths[0]) == ".json" else others
        return isinstance(first, Conversation) or any(
            readers.is_table(path, self.reading, named) for path in others
        )

    def _first(self, name: str) -> object:
        return next(readers.read(name, self.reading, Skipped(), set()), None)

    def corpora(self, tokenizer: Tokenizer) -> list[Corpus]:
        reading = self.reading
        # A stream has no end to sample up to.
        if any(name.startswith("hf:") for name in self.names):
            reading = replace(reading, max_tokens=8 * self.max_tokens)
        if not self.max_tokens or any(map(self._holds_ids, self.names)):
            return prepare.open_sources(self.names, tokenizer, reading)

        [raw] = prepare.open_sources(self.names, _BYTES, reading)
        size = max(1, min(PASSAGE, self.max_tokens // 2))
        units = Joined([Windows(raw.text, size, tail=True), raw.rows])
        chosen: list[Example] = []
        room = self.max_tokens
        # The first tokenizer settles how many passages make up --max-tokens, for all the others.
        for unit in islice(shuffled(units, self.seed), self.passages):
            example = _retokenize(unit, tokenizer)
            room -= len(example)
            if self.passages is None and room < 0 and chosen:
                break
            chosen.append(example)
        self.passages = len(chosen)
        if len(chosen) == len(units):  # all of it fits, so it need not be cut into passages
            return prepare.open_sources(self.names, tokenizer, reading)
        if not len(raw.text):
            return [replace(raw, rows=Rows.of(chosen))]
        return [
            Corpus(raw.name, "", Stream([e.ids]))
            if e.is_target[1]
            else Corpus(raw.name, "", Stream([]), rows=Rows.of([e]))
            for e in chosen
        ]

    def _holds_ids(self, name: str) -> bool:
        return prepare.is_tokenized(name) or isinstance(self._first(name), Ids)

    def _content(self, name: str) -> object:
        path, split = sources.parse(name)
        if prepare.is_prepared(name):
            return [digest_files(sorted(Path(path).rglob(META))), split]
        if fineweb.is_named(name):
            return name
        if name.startswith("hf:") or prepare.is_tokenized(name):  # too large to read for a hash
            return sources.identity(name, self.reading)
        return digest_files(sources.files(name, self.reading))


def _retokenize(unit: Example, tokenizer: Tokenizer) -> Example:
    """An example of byte tokens in another tokenizer's. It opens with the start token."""

    def encode(ids: np.ndarray) -> list[int]:
        encoded = []
        for part in np.split(ids, np.flatnonzero(ids == _BYTES.end) + 1):
            text = bytes(part[part != _BYTES.end].tolist())
            encoded += tokenizer.encode(text.decode(errors="ignore"))  # a cut may halve a character
            encoded += [tokenizer.end] * (_BYTES.end in part)
        return encoded

    ids, is_target = [tokenizer.start], [False]
    turns = np.flatnonzero(np.diff(unit.is_target[1:])) + 1  # where targets begin or stop
    for places in np.split(np.arange(1, len(unit.ids)), turns):
        counts = bool(unit.is_target[places[0]])
        encoded = encode(unit.ids[places]) or [tokenizer.end] * counts
        ids, is_target = ids + encoded, is_target + [counts] * len(encoded)
    return Example(np.array(ids), np.array(is_target), unit.condition)
