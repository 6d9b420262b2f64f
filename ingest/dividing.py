"""Which sources and splits to train on, to validate on and to score."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from config import Reading
from errors import UserError
from ingest.marks import UNMARKED, VALIDATION
from ingest.sources import Part, Source, describe, is_file, is_prepared, is_tokenized
from ingest.survey import Survey, find, why_not_data
from support.console import Skipped, say
from support.files import parse_source as parse


def divide(
    data: Sequence[str],
    val: Sequence[str],
    reading: Reading,
    skipped: Skipped,
    weighted: bool = False,
) -> list[Part]:
    """What to train on and what to validate on, given --data and --val."""
    asked = [find(name, reading, skipped, VALIDATION) for name in val]
    # A prepared folder whose own #val is asked for is trained on without it.
    data = [f"{n}#train" if f"{n}#val" in val and is_prepared(n) else n for n in data]
    chosen = [find(name, reading, Skipped()) for name in data if parse(name)[1]]
    # A source's first documents may be skipped in training so as to validate on them.
    apart = [s for s in asked if not (reading.skip_documents and s.name in data)]
    files = (file for source in apart + chosen for file in source.files.items())
    claimed = {os.path.abspath(path) for path, split in files if split in ("", "train", UNMARKED)}
    survey = Survey(_worth_reading(data, skipped), reading, skipped, claimed)
    survey.check_share()

    train, test = survey.sources(["train"]), survey.sources(["test"])
    # All share --val, or else the sources that are marked whole. Failing both, each has its own.
    marked = [s for s in survey.sources(VALIDATION) if s.name in survey.splits]
    shared = asked or marked
    own = {} if shared else {name: survey.first(name, VALIDATION) for name, _ in train}
    validated = shared or list(chain(*own.values()))
    unused = survey.unused([*train, *validated], skipped)
    for name in filter(os.path.exists, (parse(name)[0] for name, _ in chosen)):  # as in NAME#train
        unused += Survey([name], reading, Skipped()).unused([*train, *validated], Skipped())
    if not train:
        skipped.report()
        raise UserError("found no text to train on: every source is held out, skipped or empty")
    if weighted and len(train) < len(data):
        raise UserError("a source that is skipped has one of the --weights; leave both out")
    if validated and not asked:
        say(f"validating on {describe(validated)}")

    # Each data set is validated on its own text. Loose files are validated together, as a folder.
    has_loose = any(is_file(name) and not own[name] for name in own)
    if weighted or (any(own.values()) and not has_loose):
        return [Part([s], shared or own[s.name], reading, test, unused) for s in train]
    return [Part(train, validated, reading, test, unused)]


def joined(parts: Sequence[Part]) -> Part:
    """As one, for a folder of their own."""
    val = {source.name: source for part in parts for source in part.val}
    train = [source for part in parts for source in part.train]
    return parts[0]._replace(train=train, val=list(val.values()))


def to_score(data: Sequence[str], reading: Reading, skipped: Skipped) -> list[Source]:
    """Their test split; or else their validation split; or else all of them."""
    survey, words = Survey(data, reading, skipped), ["test", *VALIDATION]
    found = [source for source in survey.sources(words) if source.name in data]
    for name in [] if found else data:
        own = find(name, reading, skipped, words) if is_tokenized(name) else None
        found += [own] if own and own.name != name else survey.first(name, [*words, "train"])
    if [source.name for source in found] != list(data):
        say(f"there are several splits; scoring {describe(found)}")
    else:
        survey.unused(found, skipped)
    return found or [Source(data[0])]


def _worth_reading(data: Sequence[str], skipped: Skipped) -> list[str]:
    """The shell's * names secrets and junk too."""
    root = Path(os.path.abspath(data[0])).parent
    is_root = len(data) > 1 and (root / ".git").exists()
    if is_root and {*map(os.path.abspath, data)} == {*map(str, root.glob("[!.]*"))}:
        return [os.path.relpath(root)]  # so that git is asked
    names = []
    for name in data:
        if reason := len(data) > 1 and os.path.exists(name) and why_not_data(Path(name).absolute()):
            skipped.add(reason, name)
        else:
            names.append(name)
    return names
