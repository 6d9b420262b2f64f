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

from devices import cores
from errors import UserError
from ingest import textfiles
from recipes.common import write_lines
from recipes.speech.manifests import ENTITY_TYPES
from recipes.work import progress

VOICES = ["en-us", "en-us+f3", "en-us+m3", "en-gb"]
SENTENCES = [
    "call {PER} now", "where is {PER}", "tell {PER} to wait", "{PER} is late again",
    "drive to {LOC}", "is it cold in {LOC}", "we left {LOC} today", "{LOC} is far away",
    "she works for {ORG}", "buy shares of {ORG}", "{ORG} has closed", "who runs {ORG}",
    "{PER} lives in {LOC}", "{PER} joined {ORG}", "{ORG} moved to {LOC}",
]  # fmt: skip


def made_up_names(n: int = 6000) -> dict[str, list[str]]:
    rng = random.Random(0)
    names: dict[str, None] = {}
    onsets = ["br", "dr", "kl", "st", "tr", *"bdfghjklmnprstvwz"]
    while len(names) < n:
        syllables = [rng.choice(onsets) + rng.choice("aeiou") for _ in range(2)]
        names["".join(syllables) + rng.choice(["", "n", "l", "x", "m", "rd"])] = None
    return {kind: list(names)[start::3] for start, kind in enumerate(ENTITY_TYPES)}


def labelled_names(path: Path) -> dict[str, list[str]]:
    """The words of a CoNLL file's names (lines like `Paris I-LOC`), each under one type only."""
    kinds: dict[str, str] = {}
    for _, line in textfiles.lines(path, "utf-8"):
        word = line.split()[0].lower()
        tag = line.split()[-1][2:]
        if tag in ENTITY_TYPES and re.fullmatch("[a-z]{4,}", word):
            kinds.setdefault(word, tag)
    for word in " ".join(SENTENCES).split():
        kinds.pop(word, None)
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
        if split == "train":  # or the model learns its few names by heart, and stops listening
            taken = {name for listed in names.values() for name in listed}
            own = {kind: listed + _spliced(listed, taken) for kind, listed in own.items()}
        rows = [_sentence(f"{split}-{number:05}.wav", own) for number in range(n)]
        with ThreadPoolExecutor(cores()) as pool:
            spoken = pool.map(partial(_speak, folder), rows)
            write_lines(folder / f"{split}.jsonl", progress(spoken, n, "spoke"))


def _spliced(names: Sequence[str], taken: set[str]) -> list[str]:
    """Ten times as many new names: each has one name's start, and another's end from a vowel on."""
    rng = random.Random(0)
    parts = [re.split("(?<=[^aeiou])(?=[aeiou])", name) for name in names]
    starts = ["".join(part[:n]) for part in parts for n in range(1, min(3, len(part) + 1))]
    ends = ["".join(part[-n:]) for part in parts for n in (1, 2) if len(part) > n] or [""]
    spliced = (rng.choice(starts) + rng.choice(ends) for _ in range(10 * len(names)))
    return [name for name in spliced if len(name) > 3 and name not in taken]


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
    command = [
        "espeak-ng",
        "-z",
        "-v",
        row["voice"],
        "-w",
        folder / row["audio_filepath"],
        "--stdin",
    ]
    if subprocess.run(command, input=row["text"], text=True).returncode:
        raise UserError(f"espeak-ng could not write to {folder}")
    return row
