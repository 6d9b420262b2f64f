"""The .bin token files of nanoGPT (raw uint16) and llm.c (with a header), read in place.

`--data fineweb` is such files too: modded-nanogpt's shards of FineWeb's sample of ten billion GPT-2
tokens, downloaded into the cache folder as far as a job needs them.
"""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from config import Reading
from data import FileArray, Stream
from errors import UserError
from formats.store import Corpus, check_ids
from hf import hub
from ingest import sources
from ingest.marks import VALIDATION
from ingest.sources import Source
from support.console import say, size
from support.files import cache_folder, digest, remembered
from tokenizer import END_OF_TEXT, Tokenizer

FINEWEB = "kjj0/fineweb10B-gpt2"
FINEWEB_SHARDS = 103
SHARD_TOKENS = 10**8
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # the first of a header's 256 int32s


def open_source(source: Source, tokenizer: Tokenizer, reading: Reading) -> Corpus:
    name, split = sources.parse(source.name)
    splits = defaultdict[str, list[Path]](list)
    if sources.is_fineweb(name):
        split = "val" if split in VALIDATION else split.removeprefix("train")
        splits |= _fineweb(split, tokenizer, reading.n_shards)
    for path, word in sources.token_files(name).items():
        if {path, path.parent} & source.files.keys():  # a stored run reads no new shards
            splits[word].append(path)
    limit = 0 if "whole_shards" in reading.migrated else reading.max_tokens
    corpus = _open(name, sources.choose_split(name, splits, split or "train"), tokenizer, limit)
    if not split and (val := [splits[word] for word in VALIDATION if word in splits]):
        return replace(corpus, val=_open(name, val[0], tokenizer))
    return corpus


def _fineweb(split: str, tokenizer: Tokenizer, n_shards: int | None) -> dict[str, list[Path]]:
    if tokenizer.tokens[50256:50257] != (END_OF_TEXT.encode(),):
        raise UserError("fineweb is in GPT-2's tokens, and this model or --tokenizer has others")
    n_train = 0 if split else n_shards or 0
    if split != "val" and not n_train:
        raise UserError("fineweb is for training; its split to score on is 'fineweb#val'")
    if n_train > FINEWEB_SHARDS:
        raise UserError(f"--fineweb-shards must be at most {FINEWEB_SHARDS}")

    folder = cache_folder() / "fineweb"
    val = [folder / "fineweb_val_000000.bin"]
    train = [folder / f"fineweb_train_{n + 1:06}.bin" for n in range(n_train)]
    if missing := [path for path in val + train if not path.exists()]:
        n_bytes, free = len(missing) * 2 * SHARD_TOKENS, shutil.disk_usage(folder.parent).free
        say(f"downloading {len(missing)} of {FINEWEB}'s shards, about {size(n_bytes)}, to {folder}")
        if n_bytes > free:
            raise UserError(f"{folder} has {size(free)} free; set FLATGPT_CACHE to another folder")
    for path in missing:
        hub.download_data(FINEWEB, path)
    return {"train": train, "val": val}


def _open(name: str, paths: Sequence[Path], tokenizer: Tokenizer, max_tokens: int = 0) -> Corpus:
    shards: list[Any] = [_tokens(path) for path in paths]
    if max_tokens:
        shards = Stream(shards).slice(0, max_tokens)
    hashes = []
    for shard in shards:
        n_bytes = len(shard) * shard.dtype.itemsize
        sha256, highest = remembered(shard.path, n_bytes, _scan, shard)
        check_ids(np.array(highest), tokenizer, shard.path)
        hashes.append(sha256)
    return Corpus(name, digest(hashes), Stream(shards), is_bin=True)


def _scan(shard: FileArray) -> tuple[str, int]:
    content, highest = hashlib.sha256(), 0
    for start in range(0, len(shard), 2**22):
        piece = np.asarray(shard[start : start + 2**22])
        content.update(piece.data)
        highest = max(highest, int(piece.max()))
    return content.hexdigest(), highest


def _tokens(path: Path) -> FileArray:
    if (path.parent / "meta.pkl").exists():
        raise UserError(
            f"{path} has a vocabulary of its own in meta.pkl, which is not read; "
            "give the text itself, with --tokenizer bytes"
        )
    size, header = path.stat().st_size, np.fromfile(path, "<i4", count=256)
    dtype, offset, n = np.dtype("<u2"), 0, size // 2
    if len(header) == 256 and header[0] in _LLMC_TYPES:
        dtype, offset, n = np.dtype(_LLMC_TYPES[header[0]]), 1024, int(header[2])
    if size != offset + n * dtype.itemsize:
        raise UserError(f"{path} is cut short or is not a token file: its size is {size} bytes")
    if not offset and (bits := _wider_ids(path)):
        raise UserError(
            f"{path} holds {bits}-bit ids, and a .bin without a header must hold 16-bit ones; "
            f"for ids below 65,536, np.fromfile(FILE, 'int{bits}').astype('uint16').tofile(NEW) "
            "converts it"
        )
    return FileArray.open(path, dtype, (n,), offset)


def _wider_ids(path: Path) -> int:
    """Read as 16 bits, wider ids have a high half that is 0, or below 4 in a large vocabulary."""
    halves = np.fromfile(path, "<u2", count=2**20)
    low, high = halves[::2], halves[1::2]
    if len(high) < 8 or not low.any() or high.max() > min(3, low.max() // 256):
        return 0
    return 32 if low[1::2].any() else 64
