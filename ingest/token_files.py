"""The .bin token files of nanoGPT (raw uint16) and llm.c (with a header), read in place."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data import Stream
from errors import UserError
from ingest import sources
from ingest.store import META, Corpus
from support.console import say
from support.files import digest, read_json, write_json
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


def open_token_files(source: str, tokenizer: Tokenizer, cache_dir: Path) -> Corpus:
    name, split = sources.parse(source)
    splits = find(source)
    val = splits.get("val") or splits.get("validation") or splits.get("valid")
    if not split and val and "train" in splits:
        train = _open(name, splits["train"], tokenizer, cache_dir)
        return replace(train, val=_open(name, val, tokenizer, cache_dir))
    return _open(name, sources.choose_split(name, splits, split), tokenizer, cache_dir)


def _open(name: str, paths: Sequence[Path], tokenizer: Tokenizer, cache_dir: Path) -> Corpus:
    shards, hashes = [_tokens(path) for path in paths], []
    for path, shard in zip(paths, shards, strict=True):
        record = cache_dir / f"token-file-{digest(sources.stamp(path))}.json"
        if not record.exists():  # one pass over each file, ever
            say(f"checking {path}")
            highest = int(shard.max(initial=0))
            write_json(
                record, {"sha256": hashlib.sha256(shard.data).hexdigest(), "highest": highest}
            )
        facts = read_json(record)
        if facts["highest"] >= len(tokenizer):
            raise UserError(
                f"{path} has the id {facts['highest']}, but the tokenizer has {len(tokenizer)} "
                "tokens; give the --tokenizer that made it"
            )
        hashes.append(facts["sha256"])
    return Corpus(name, digest(hashes), Stream(shards))


def _tokens(path: Path) -> np.ndarray:
    if (path.parent / "meta.pkl").exists():
        raise UserError(
            f"{path} has a vocabulary of its own in meta.pkl, which is not read; "
            "give the text itself, with --tokenizer bytes"
        )
    size, header = path.stat().st_size, np.fromfile(path, "<i4", count=256)
    if len(header) == 256 and header[0] in _LLMC_TYPES:
        dtype, offset, n = np.dtype(_LLMC_TYPES[header[0]]), 1024, int(header[2])
    else:
        dtype, offset, n = np.dtype("<u2"), 0, size // 2
    if size != offset + n * dtype.itemsize:
        raise UserError(f"{path} is cut short or is not a token file: its size is {size} bytes")
    return np.asarray(np.memmap(path, dtype, "r", offset)) if n else np.empty(0, dtype)
