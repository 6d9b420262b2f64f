"""Public files from the Hub, by the variables of its client, which the core does not depend on."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import requests  # comes with tiktoken

from errors import UserError, summary
from formats.vocabulary import load_tokenizer
from support.console import StatusLine, size
from support.files import cache_folder, flush, lock_for, locked
from tokenizer import Tokenizer

HUB = "https://huggingface.co"
TIMEOUT = 30  # seconds without an answer
PAUSES = 1, 4, 16, 60  # seconds before each further try
_FAULTS = requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError
GPT2_SHA256 = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}


def download(place: str, path: Path, is_right: Callable[[Path], bool], remedy: str = "") -> None:
    """Unless `path` is there already. Of several ranks one downloads, and the rest wait."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(path.name + ".partial")
    with locked(lock_for(path)):
        if path.exists() and is_right(path):
            return
        try:
            _fetch_to_the_end(place, draft)
            if not is_right(draft):
                draft.unlink()
                raise OSError("what came is another file")
        except OSError as error:
            raise UserError(
                f"cannot download {HUB}{place} ({summary(error)}); the same command goes on where "
                f"this stopped, and so does one that finds the file in {path.parent}{remedy}"
            ) from error
        flush(draft)
        draft.replace(path)


def _fetch_to_the_end(place: str, draft: Path) -> None:
    """After a fault, go on from where it broke off, until several tries in a row bring nothing."""
    pauses, reached = list(PAUSES), 0
    while True:
        try:
            return _fetch(place, draft)
        except _FAULTS:
            if draft.stat().st_size > reached:
                pauses, reached = list(PAUSES), draft.stat().st_size
            # If nothing has ever come into this folder, there may be no network: say so at once.
            if not pauses or not any(path.stat().st_size for path in draft.parent.iterdir()):
                raise
            time.sleep(pauses.pop(0))


def _fetch(place: str, draft: Path) -> None:
    tiktokens = os.environ.get("TIKTOKEN_CACHE_DIR")
    copy = Path(tiktokens or "", hashlib.sha1((HUB + place).encode()).hexdigest())
    if tiktokens and copy.is_file():
        shutil.copyfile(copy, draft)
        return
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise OSError("HF_HUB_OFFLINE is set")

    url = os.environ.get("HF_ENDPOINT", HUB).rstrip("/") + place
    retry = requests.adapters.Retry(5, connect=0, read=0, status_forcelist=[429], backoff_factor=2)
    with requests.Session() as session, draft.open("ab") as file, StatusLine() as status:
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))
        skip = max(0, file.tell() - 1)  # a server refuses to go on from a file's very end
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={skip}-"} if skip else {})
        response = session.get(url, headers=headers, timeout=TIMEOUT, stream=True)
        response.raise_for_status()
        file.seek(file.truncate(skip if response.status_code == 206 else 0))
        for block in response.iter_content(2**16):
            file.write(block)
            status.show(f"{draft.stem}: {size(file.tell())}")


def gpt2_tokenizer() -> Tokenizer:
    def is_right(path: Path) -> bool:
        return hashlib.sha256(path.read_bytes()).hexdigest() in GPT2_SHA256.values()

    folder, remedy = cache_folder() / "gpt2", "; --tokenizer bpe:8192 needs no network"
    for name in GPT2_SHA256:
        download(f"/openai-community/gpt2/resolve/main/{name}", folder / name, is_right, remedy)
    return load_tokenizer(folder, "gpt2")
