"""`--data fineweb`: FineWeb's sample of ten billion tokens, downloaded as far as a job needs it.

These are modded-nanogpt's shards: GPT-2's tokens in llm.c's format. They stay in the cache folder.
"""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

from config import Reading
from errors import UserError, summary
from hf import download
from ingest import sources, token_files
from ingest.store import Corpus
from support.cache_folder import cache_folder
from support.console import StatusLine, say, size
from support.files import locked, publish
from tokenizer import END_OF_TEXT, Tokenizer

REPO = "kjj0/fineweb10B-gpt2"
SHARDS = 103
SHARD_TOKENS = 10**8


def is_named(source: str) -> bool:
    """A file or folder of that name wins."""
    return sources.parse(source)[0] == "fineweb" and not os.path.exists("fineweb")


def shards_for(tokens: float) -> int:
    return max(1, math.ceil(min(tokens / SHARD_TOKENS, SHARDS)))


def open_fineweb(split: str, tokenizer: Tokenizer, reading: Reading) -> Corpus:
    if tokenizer.tokens[50256:50257] != (END_OF_TEXT.encode(),):
        raise UserError("fineweb is in GPT-2's tokens, and this model or --tokenizer has others")
    val, shards = "fineweb_val_000000.bin", getattr(reading, "fineweb_shards", None)
    if split in sources.VALIDATION:
        return token_files.open_shards("fineweb", _fetch([val]), tokenizer, reading.max_tokens)
    if split not in ("", "train") or not shards:
        raise UserError("fineweb is for training; its split to score on is 'fineweb#val'")
    if shards > SHARDS:
        raise UserError(f"--fineweb-shards must be at most {SHARDS}")
    paths = _fetch([val, *(f"fineweb_train_{n:06}.bin" for n in range(1, shards + 1))])
    train = token_files.open_shards("fineweb", paths[1:], tokenizer, reading.max_tokens)
    return replace(train, val=token_files.open_shards("fineweb", paths[:1], tokenizer))


def _fetch(names: list[str]) -> list[Path]:
    """Of several ranks one downloads, and the rest wait."""
    folder = cache_folder() / "fineweb"
    with locked(folder / ".lock"), StatusLine() as status:
        if missing := [name for name in names if not (folder / name).exists()]:
            needed, free = len(missing) * 2 * SHARD_TOKENS, shutil.disk_usage(folder).free
            what = f"{len(missing)} of {REPO}'s shards, about {size(needed)}"
            if needed > free:
                raise UserError(
                    f"fineweb needs {what}, and {folder} has {size(free)} free; "
                    "set FLATGPT_CACHE to another folder"
                )
            say(f"downloading {what}, to {folder}", any_rank=True)
        for number, name in enumerate(missing, 1):
            try:
                _download(folder / name, status, f"{number} of {len(missing)}")
            except OSError as error:
                raise UserError(
                    f"cannot download {name} of {REPO} ({summary(error)}); the same command goes "
                    f"on where this stopped, and so does one that finds the file in {folder}"
                ) from error
    return [folder / name for name in names]


def _download(path: Path, status: StatusLine, which: str) -> None:
    draft = path.with_name(path.name + ".partial")
    # One byte is fetched again, since a server refuses to go on from a file's very end.
    skip = max(0, draft.stat().st_size - 1) if draft.exists() else 0
    place = f"/datasets/{REPO}/resolve/main/{path.name}"
    with download.request(place, skip) as response, draft.open("ab") as file:
        file.seek(file.truncate(skip if response.status_code == 206 else 0))
        total = file.tell() + int(response.headers.get("Content-Length", 2 * SHARD_TOKENS))
        for block in response.iter_content(2**16):
            file.write(block)
            status.show(f"shard {which}: {size(file.tell())} of {size(total)}", file.tell() / total)
    if not token_files.is_whole_shard(draft):
        draft.unlink()
        raise OSError("what came is not a whole shard")
    publish(draft, path)
