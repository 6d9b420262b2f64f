"""The text that revisions are scored on, in each revision's own tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from checkpoint import Checkpoint
from config import Reading, Settings, flag_values, read_run, run_around
from core.console import Skipped, say
from core.files import digest, digest_files
from data import Dataset, Example, Joined, Stream, Windows, fixed_sample, shuffled
from errors import UserError
from ingest import prepare, rows, sources
from ingest.corpora import fingerprint, open_sources, open_splits
from ingest.sources import suffix
from ingest.store import META, Corpus, Rows, find_gaps
from scoring.results import Results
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
                corpora = [_without_start(corpus, loaded.tokenizer.start) for corpus in corpora]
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
        try:
            described = read_run(run_around(model))
        except UserError as error:
            raise UserError(f"{error}; give --data") from error
        super().__init__(described["data"]["fingerprint"], max_tokens, seed)
        wanted = ["data", "val", "weights", "fineweb_shards", *vars(Reading())]
        self.settings = Settings(**{n: v for n, v in described["settings"].items() if n in wanted})

    def corpora(self, tokenizer: Tokenizer) -> list[Corpus]:
        train, val = open_splits(self.settings, tokenizer)
        if fingerprint(train, val) != self.fingerprint:
            raise UserError("the run's data has changed since it was trained; give --data")
        return val


class Sources(EvalText):
    """`--data`. A sample of it is drawn as text, so that every tokenizer is given the same."""

    def __init__(self, names: Sequence[str], reading: Reading, seed: int, results: Results) -> None:
        self.reading = replace(Reading(**flag_values(reading, Reading)), max_tokens=0)
        self.names = list(map(self._split_to_score, names))
        contents, flags = list(map(self._content, self.names)), flag_values(self.reading)
        super().__init__(digest([contents, flags]), reading.max_tokens, seed)
        stored = {record["protocol"]["data"] for record in results.records()}
        if stored and self.fingerprint not in stored:
            from core import migrate

            earlier = migrate.text_fingerprint(contents, flags, any(map(self._as_rows, self.names)))
            self.fingerprint = earlier if earlier in stored else self.fingerprint

    def _split_to_score(self, name: str) -> str:
        if sources.is_tokenized(name):
            return name
        if split := sources.held_out(name, self.reading, ["test", *sources.VALIDATION]):
            say(f"{name} has several splits; scoring {split}")
        return split or name

    def _as_rows(self, name: str) -> bool:
        """Whether it has sheets, JSON in a folder, conversations or labels."""
        if name.startswith("hf:") or sources.is_tokenized(name):
            return False
        first, named = self._first(name), sources.is_file(name)
        if type(first) is rows.Row:
            return not first.content[1][1:].all()
        plain = (*sources.TABLES, ".json") if named else sources.TABLES
        paths = filter(Path.is_file, sources.find(name, self.reading, Skipped()))
        return isinstance(first, rows.Conversation) or any(
            suffix(path) not in plain and rows.is_table(path, self.reading, named) for path in paths
        )

    def _first(self, name: str) -> object:
        return next(prepare.read(name, self.reading, Skipped(), set()), None)

    def corpora(self, tokenizer: Tokenizer) -> list[Corpus]:
        reading = self.reading
        # A stream has no end to sample up to.
        if any(name.startswith("hf:") for name in self.names):
            reading = replace(reading, max_tokens=8 * self.max_tokens)
        if not self.max_tokens or any(map(self._holds_ids, self.names)):
            return open_sources(self.names, tokenizer, reading)

        [raw] = open_sources(self.names, _BYTES, reading)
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
            return open_sources(self.names, tokenizer, reading)
        if not len(raw.text):
            return [replace(raw, rows=_as_rows(chosen))]
        return [
            Corpus(raw.name, "", Stream([e.ids]))
            if e.is_target[1]
            else Corpus(raw.name, "", Stream([]), rows=_as_rows([e]))
            for e in chosen
        ]

    def _holds_ids(self, name: str) -> bool:
        return sources.is_tokenized(name) or type(self._first(name)) is rows.Row

    def _content(self, name: str) -> object:
        path, split = sources.parse(name)
        if sources.is_prepared(name):
            return [digest_files(sorted(Path(path).rglob(META))), split]
        if sources.is_fineweb(name):
            return name
        if name.startswith("hf:") or sources.is_tokenized(name):  # too large to read for a hash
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


def _without_start(corpus: Corpus, start: int) -> Corpus:
    opens = len(corpus.text) and np.asarray(corpus.text.slice(0, 1)[0])[0] == start
    text = Stream(corpus.text.slice(int(opens), len(corpus.text)))
    return replace(corpus, text=text, rows=replace(corpus.rows, without=start))


def _as_rows(examples: Sequence[Example]) -> Rows:
    """Rows in memory, from examples that each have a target."""
    conditions = [e.condition for e in examples if e.condition is not None]
    index = np.zeros((1 + len(examples), 3), np.int64)
    index[1:, 0] = np.cumsum([len(e.ids) for e in examples])
    index[1:, 1] = [e.is_target.argmax() for e in examples]
    index[1:, 2] = np.cumsum([len(c) for c in conditions]) if conditions else 0
    vectors = np.concatenate(conditions) if conditions else np.empty((0, 0))
    gaps = [at + find_gaps(e.is_target) for at, e in zip(index[:, 0], examples, strict=False)]
    tokens = np.concatenate([e.ids for e in examples])
    return Rows(tokens, index, vectors, np.arange(len(examples)), np.concatenate(gaps))
