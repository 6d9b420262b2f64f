"""The Hugging Face Hub: a model's revisions and files, a data set's files, and GPT-2's vocabulary.

A model is named OWNER/NAME[@REVISION]. The Hub's client, `huggingface_hub`, keeps the cache, sends
the user's token and knows the offline mode. `patiently` waits when the Hub is busy or failing.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import requests  # comes with tiktoken

from errors import UserError, explained, need, summary
from formats import vocabulary
from hf.layouts import WEIGHT_FILES, weight_files
from support.console import warn
from support.files import cache_folder, lock_for, locked
from tokenizer import Tokenizer

HUB = "https://huggingface.co"
TIMEOUT = 30  # seconds without an answer
# Seconds before each retry. They add up to ten minutes, and a rate limit lasts at most five.
PAUSES = [1, 2, 4, 8, 15, 30] + [60] * 9
_BUSY = 429, 500, 502, 503, 504
# A connection that was made, and then broke. By name, since clients differ in their HTTP library.
_BROKEN = "ReadError", "ReadTimeout", "RemoteProtocolError", "ChunkedEncodingError"
GPT2_SHA256 = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}


def patiently(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Retry while the Hub is busy or failing. With no network at all, this does not wait."""
    for seconds in PAUSES:
        try:
            return call(*args, **options)
        except Exception as error:
            if status(error) not in _BUSY and type(error).__name__ not in _BROKEN:
                raise
            warn(f"the Hub failed ({status(error) or summary(error)}); retrying in {seconds} s")
        time.sleep(seconds)
    return call(*args, **options)


def status(error: Exception) -> int | None:
    """The HTTP status behind an error; None if no answer came."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return getattr(response, "status_code", None)


def parse(name: str) -> tuple[str, str]:
    repo, _, revision = name.partition("@")
    return repo, revision or "main"


def revisions(repo: str) -> list[str]:
    """Tags and branches, in no order. `main` mostly repeats one, so it counts only when alone."""
    client = need("huggingface_hub", "hub")
    with explained(f"cannot list the revisions of {repo} (one can be named, as in {repo}@main)"):
        try:
            listed = patiently(client.list_repo_refs, repo)
        except Exception as error:
            refs = Path(client.constants.HF_HUB_CACHE, f"models/{repo}".replace("/", "--"), "refs")
            cached = [ref.name for ref in refs.glob("*") if is_cached(f"{repo}@{ref.name}")]
            if status(error) or not cached:
                raise
            warn(f"the Hub is out of reach; taking the revisions of {repo} that are cached")
            return cached
    commits = {ref.name: ref.target_commit for ref in listed.tags + listed.branches}
    if (main := commits.pop("main", None)) and commits and main not in commits.values():
        warn(f"{repo}: main is none of its tags and branches; to score it too, give {repo}@main")
    return list(commits) or ["main"]


def is_cached(name: str, cache_dir: Path | None = None) -> bool:
    """Whether a revision's weights have been downloaded, by us or by `transformers`."""
    look_up = need("huggingface_hub", "hub").try_to_load_from_cache
    repo, revision = parse(name)
    return any(isinstance(look_up(repo, file, cache_dir, revision), str) for file in WEIGHT_FILES)


def download(name: str, files: Iterable[str], cache_dir: Path | None = None) -> Path:
    """The revision's folder, which is named by its commit, with those of the files that it has."""
    repo, revision = parse(name)
    folder = None
    for file in "config.json", *files:
        if path := _fetch(repo, revision, file, cache_dir):
            folder = path.parent
            revision = folder.name  # a revision may move meanwhile, but a commit does not
    if not folder:
        raise UserError(f"{name} is not a folder here, and the Hub has no config.json by that name")
    return folder


def download_weights(name: str, folder: Path, cache_dir: Path | None = None) -> None:
    """Into the folder that `download` gave."""
    repo, _ = parse(name)
    if any(_fetch(repo, folder.name, file, cache_dir) for file in WEIGHT_FILES):
        for shard in weight_files(folder):
            _fetch(repo, folder.name, shard.name, cache_dir)


def _fetch(repo: str, revision: str, file: str, cache_dir: Path | None) -> Path | None:
    """None if the revision has no such file."""
    client = need("huggingface_hub", "hub")
    name = f"{repo}@{revision}"
    noted = client.try_to_load_from_cache(repo, file, cache_dir, revision)  # as there or as missing
    if noted and re.fullmatch("[0-9a-f]{40}", revision):  # a commit never changes
        return Path(noted) if isinstance(noted, str) else None
    with explained(f"{name} is not a folder here, and the Hub did not give it"):
        try:
            download = client.hf_hub_download
            return Path(patiently(download, repo, file, revision=revision, cache_dir=cache_dir))
        except client.errors.EntryNotFoundError as error:
            # The client raises this too when it cannot reach the Hub. Then the file is missing only
            # if that was noted, or if an earlier download of the model did not bring it.
            is_offline = not status(error)
            if status(error) == 404 or (is_offline and (noted or is_cached(name, cache_dir))):
                return None
            raise


def load_pretrained(
    kind: str, name: str, extra: str, trust: bool | None = None, **options: Any
) -> Any:
    """One of `transformers`' Auto classes, from a folder or the Hub. `trust` is the value of
    --trust-remote-code, for a command that has that flag."""
    transformers = need("transformers", extra)
    transformers.logging.disable_progress_bar()
    repo, revision = (name, "main") if Path(name).exists() else parse(name)
    try:
        return getattr(transformers, kind).from_pretrained(
            repo, revision=revision, trust_remote_code=bool(trust), **options
        )
    except Exception as error:  # each model fails in ways of its own
        if trust is False and "trust_remote_code" in str(error):
            raise UserError(
                "it has code of its own; to run it, give --trust-remote-code"
            ) from error
        raise UserError(f"`transformers` cannot load {name}: {summary(error)}") from error


def download_data(repo: str, path: Path) -> None:
    """The data set's file of that name. Of several ranks one downloads it, and the rest wait."""
    download = need("huggingface_hub", "hub").hf_hub_download
    advice = f"; the same command goes on with the files that {path.parent} still lacks"
    with locked(lock_for(path)), explained(f"cannot download {path.name} of {repo}", advice):
        if not path.exists():
            patiently(download, repo, path.name, repo_type="dataset", local_dir=path.parent)


def gpt2_tokenizer() -> Tokenizer:
    """The one download without the Hub's client, so that training GPT-2 needs no extra."""
    folder = cache_folder() / "gpt2"
    folder.mkdir(exist_ok=True)
    advice = f"; copy it into {folder}, or give --tokenizer bpe:8192, which needs no network"
    for name, sha256 in GPT2_SHA256.items():
        path, place = folder / name, f"/openai-community/gpt2/resolve/main/{name}"
        with locked(lock_for(path)), explained(f"cannot download {HUB}{place}", advice):
            if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
                content = patiently(_get, place)
                if hashlib.sha256(content).hexdigest() != sha256:
                    raise OSError("what came is another file")
                path.write_bytes(content)  # if this is cut short, its hash shows it the next time
    return vocabulary.load_tokenizer(folder, "gpt2")


def _get(place: str) -> bytes:
    """A small file from tiktoken's cache, or else from the Hub, by the variables of its client."""
    tiktokens = os.environ.get("TIKTOKEN_CACHE_DIR")
    copy = Path(tiktokens or "", hashlib.sha1((HUB + place).encode()).hexdigest())
    if tiktokens and copy.is_file():
        return copy.read_bytes()
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise OSError("HF_HUB_OFFLINE is set")
    url, token = os.environ.get("HF_ENDPOINT", HUB).rstrip("/") + place, os.environ.get("HF_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    response = requests.get(url, headers=headers, timeout=TIMEOUT)
    response.raise_for_status()
    return response.content
