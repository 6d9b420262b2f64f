"""GPT-2's own tokenizer, downloaded once into the cache folder."""

import hashlib
import os
from pathlib import Path

from errors import UserError, summary
from hf import download
from hf.vocabulary import load_tokenizer
from support.cache_folder import cache_folder
from support.files import locked
from tokenizer import Tokenizer

_GPT2_SHA256 = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}


def gpt2_tokenizer() -> Tokenizer:
    folder = cache_folder() / "gpt2"
    with locked(folder / ".lock"):
        for name, sha256 in _GPT2_SHA256.items():
            path = folder / name
            if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
                continue
            try:
                content = _download(f"/openai-community/gpt2/resolve/main/{name}")
                if hashlib.sha256(content).hexdigest() != sha256:
                    raise OSError("what came is another file")
            except OSError as error:
                raise UserError(
                    f"cannot download GPT-2's {name} ({summary(error)}); copy it to {folder}, "
                    "or give --tokenizer bpe:8192, which needs no network"
                ) from error
            path.write_bytes(content)
    return load_tokenizer(folder, "gpt2")


def _download(place: str) -> bytes:
    kept, url = os.environ.get("TIKTOKEN_CACHE_DIR"), download.HUB + place
    if kept and (copy := Path(kept, hashlib.sha1(url.encode()).hexdigest())).is_file():
        return copy.read_bytes()
    with download.request(place) as response:
        return response.content
