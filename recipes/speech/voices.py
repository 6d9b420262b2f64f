"""A corpus to try the speech recipe on: simple sentences about names, spoken by espeak-ng.

The speech is synthetic, and far more regular than a person's. No test name occurs in training.
"""

import random
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from errors import UserError
from ingest import textfiles
from recipes.common import write_lines
from recipes.speech.tokens import ENTITY_TYPES
from recipes.work import progress
from support.workers import cores

VOICES = ["en-us", "en-us+f3", "en-us+m3", "en-gb"]
SENTENCES = [
    "call {PER} now", "where is {PER}", "tell {PER} to wait", "{PER} is late again",
    "drive to {LOC}", "is it cold in {LOC}", "we left {LOC} today", "{LOC} is far away",
    "she works for {ORG}", "buy shares of {ORG}", "{ORG} has closed", "who runs {ORG}",
    "{PER} lives in {LOC}", "{PER} joined {ORG}", "{ORG} moved to {LOC}",
]  # fmt: skip
PLAIN_WORDS = set(" ".join(SENTENCES).split())
# The parts of a made-up name, as English spells them. A common part stands there more often,
# and "||" is an empty one.
CONSONANTS = "b|b|c|c|ch|d|d|f|g|h|k|l|l|m|m|n|p|r|r|s|s|t|t|v|w|"
STARTS = CONSONANTS * 3 + "|" * 12 + "h|h|j|j|sh|th|wh|y|z|bl|br|cl|cr|dr|fl|fr|gr|ph|pr|sc|st|tr"
VOWELS = "a|a|a|e|e|i|i|o|o|u|" * 6 + "e|e|y|ai|au|ay|ea|ee|ei|ia|ie|io|oa|oo|ou|ow"
MIDDLES = CONSONANTS * 2 + (
    "l|n|n|n|r|r|x|z|br|ck|ct|dr|ff|ld|ll|ll|lt|mb|mp|nc|nd|nd|ng|nn|ns|nt|qu|rb|rd|rg|rl|rm|rn|rr"
    "|rs|rt|sh|ss|st|st|th|tr|tt"
)
ENDS = "|" * 12 + (
    "c|d|k|l|l|m|n|n|n|n|r|r|r|s|s|s|t|t|x|z|ce|ch|ck|de|ds|ge|ld|le|ll|ly|nd|ne|ng|ns|nt|ny|rd|re"
    "|rg|rk|rn|rs|rt|ry|se|sh|ss|st|te|th|ts|ty|ght|ley|man|nia|son|ton|ford|land|tion"
)


def made_up_names(n: int = 18_000) -> dict[str, list[str]]:
    """Of one to four syllables. Were they few, a model would learn them by heart."""
    rng = random.Random(0)
    names: dict[str, None] = {}
    while len(names) < n:
        inner = [VOWELS, MIDDLES] * rng.choice([0, 0, 1, 1, 1, 1, 2, 2, 3])
        name = "".join(rng.choice(part.split("|")) for part in [STARTS, *inner, VOWELS, ENDS])
        if len(name) > 3 and name not in PLAIN_WORDS:
            names[name] = None
    return {kind: list(names)[start::3] for start, kind in enumerate(ENTITY_TYPES)}


def labelled_names(path: Path) -> dict[str, list[str]]:
    """The words of a CoNLL file's names (lines like `Paris I-LOC`), each under one type only."""
    kinds: dict[str, str] = {}
    for _, line in textfiles.lines(path, "utf-8"):
        word = line.split()[0].lower()
        tag = line.split()[-1][2:]
        if tag in ENTITY_TYPES and re.fullmatch("[a-z]{4,}", word) and word not in PLAIN_WORDS:
            kinds.setdefault(word, tag)
    names = {kind: [word for word in kinds if kinds[word] == kind] for kind in ENTITY_TYPES}
    if min(map(len, names.values())) < 2:
        raise UserError(f"{path} needs lines like 'Paris I-LOC', two or more for PER, LOC and ORG")
    return names


def speak_corpus(folder: Path, names: Mapping[str, Sequence[str]], sentences: int) -> None:
    """train.jsonl, test.jsonl and their WAV files. Every tenth name is kept for the test."""
    if not shutil.which("espeak-ng"):
        raise UserError("the demo needs espeak-ng; install it, as in: apt install espeak-ng")
    folder.mkdir(parents=True, exist_ok=True)
    for split, n in ("train", sentences), ("test", 200):
        if (folder / f"{split}.jsonl").exists():
            continue
        own = {
            kind: [name for i, name in enumerate(listed) if (i % 10 == 0) == (split == "test")]
            for kind, listed in names.items()
        }
        if split == "train":  # made-up names fill up a short list
            taken = {name for listed in names.values() for name in listed}
            for kind, more in made_up_names().items():
                own[kind] += [name for name in more if name not in taken]
        rows = [_sentence(f"{split}-{number:05}.wav", own) for number in range(n)]
        with ThreadPoolExecutor(cores()) as pool:
            spoken = pool.map(partial(_speak, folder), rows)
            write_lines(folder / f"{split}.jsonl", progress(spoken, n, "spoke"))


def _sentence(file: str, names: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    rng = random.Random(file)
    template = rng.choice(SENTENCES)
    chosen = {kind: rng.choice(names[kind]) for kind in re.findall(r"{(\w+)}", template)}
    return {
        "audio_filepath": file,
        "text": template.format(**chosen),
        "b_words": list(chosen.values()),
        "entities": [{"text": name, "type": kind} for kind, name in chosen.items()],
        "voice": rng.choice(VOICES),
    }


def _speak(folder: Path, row: dict[str, Any]) -> dict[str, Any]:
    file = folder / row["audio_filepath"]
    command = ["espeak-ng", "-z", "-v", row["voice"], "-w", file, "--stdin"]
    if subprocess.run(command, input=row["text"], text=True).returncode:
        raise UserError(f"espeak-ng could not write to {folder}")
    return row
