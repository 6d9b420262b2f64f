"""The .bin token files of nanoGPT (raw uint16) and llm.c (with a header), read in place."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data import Stream
from errors import UserError
from ingest import sources
from ingest.file_array import FileArray
from ingest.store import META, Corpus
from support.cache_folder import remembered
from support.files import digest
from tokenizer import Tokenizer

_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # the first of a header's 256 int32s


def find(source: str) -> dict[str, list[Path]]:
    """A source's token files by split; nothing if it is another kind of source."""
    root = Path(sources.parse(source)[0])
    if root.is_file():
        return {"": [root]} if root.suffix.lower() == ".bin" else {}
    if not root.is_dir() or (root / META).exists():
        return {}
    entries = sorted(path for path in root.iterdir() if not path.name.startswith("."))
    paths = [path for path in entries if path.suffix.lower() == ".bin"]
    splits = sources.by_split(paths, root)
    return splits if "train" in splits or paths == entries else {}


def open_token_files(source: str, tokenizer: Tokenizer, max_tokens: int = 0) -> Corpus:
    name, split = sources.parse(source)
    splits = find(source)
    val = next(filter(None, map(splits.get, sources.VALIDATION)), None)
    if not split and val and "train" in splits:
        train = open_shards(name, splits["train"], tokenizer, max_tokens)
        return replace(train, val=open_shards(name, val, tokenizer))
    return open_shards(name, sources.choose_split(name, splits, split), tokenizer, max_tokens)


def open_shards(
    name: str, paths: Sequence[Path], tokenizer: Tokenizer, max_tokens: int = 0
) -> Corpus:
    shards: list[Any] = [_tokens(path) for path in paths]
    if max_tokens:
        shards = Stream(shards).slice(0, max_tokens)
    hashes = []
    for shard in shards:
        n_bytes = len(shard) * shard.dtype.itemsize
        sha256, highest = remembered(shard.path, f"{n_bytes} bytes", n_bytes, partial(_scan, shard))
        if highest >= len(tokenizer):
            raise UserError(
                f"{shard.path} has the id {highest}, but the tokenizer has {len(tokenizer)} "
                "tokens; give the --tokenizer that made it"
            )
        hashes.append(sha256)
    return Corpus(name, digest(hashes), Stream(shards))


def _scan(shard: FileArray) -> tuple[str, int]:
    content, highest = hashlib.sha256(), 0
    for piece in shard.pieces():
        content.update(piece.data)
        highest = max(highest, int(piece.max()))
    return content.hexdigest(), highest


def _tokens(path: Path) -> FileArray:
    if (path.parent / "meta.pkl").exists():
        raise UserError(
            f"{path} has a vocabulary of its own in meta.pkl, which is not read; "
            "give the text itself, with --tokenizer bytes"
        )
    dtype, offset, n = _layout(path)
    if (size := path.stat().st_size) != offset + n * dtype.itemsize:
        raise UserError(f"{path} is cut short or is not a token file: its size is {size} bytes")
    if not offset and (bits := _wider_ids(path)):
        raise UserError(
            f"{path} holds {bits}-bit ids, and a .bin without a header must hold 16-bit ones; "
            f"for ids below 65,536, np.fromfile(FILE, 'int{bits}').astype('uint16').tofile(NEW) "
            "converts it"
        )
    return FileArray.open(path, dtype, (n,), offset)


def _layout(path: Path) -> tuple[np.dtype, int, int]:
    """The ids' type, the byte at which they begin, and how many there should be."""
    header = np.fromfile(path, "<i4", count=256)
    if len(header) == 256 and header[0] in _LLMC_TYPES:
        return np.dtype(_LLMC_TYPES[header[0]]), 1024, int(header[2])
    return np.dtype("<u2"), 0, path.stat().st_size // 2


def is_whole_shard(path: Path) -> bool:
    dtype, offset, n = _layout(path)
    return offset > 0 and path.stat().st_size == offset + n * dtype.itemsize


def _wider_ids(path: Path) -> int:
    """Read as 16 bits, wider ids have a high half that is 0, or below 4 in a large vocabulary."""
    halves = np.fromfile(path, "<u2", count=2**20)
    low, high = halves[::2], halves[1::2]
    if len(high) < 8 or not low.any() or high.max() > min(3, low.max() // 256):
        return 0
    return 32 if low[1::2].any() else 64
