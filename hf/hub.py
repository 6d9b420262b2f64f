"""Models on the Hugging Face Hub: their revisions and their files. Code runs only if trusted.

A model is named OWNER/NAME[@REVISION]. The Hub's client keeps the cache, knows the offline mode,
and waits when the Hub asks for fewer downloads.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from errors import UserError, need, summary
from formats import vocabulary
from hf.layouts import WEIGHT_FILES, weight_files
from support.console import warn


def parse(name: str) -> tuple[str, str]:
    repo, _, revision = name.partition("@")
    return repo, revision or "main"


def revisions(repo: str) -> list[str]:
    """Tags and branches, in no order. `main` mostly repeats one, so it counts only when alone."""
    client = need("huggingface_hub", "hub")
    with explained(f"cannot list the revisions of {repo} (one can be named, as in {repo}@main)"):
        try:
            listed = patiently(client.list_repo_refs, repo)
        except Exception:
            refs = Path(client.constants.HF_HUB_CACHE, f"models/{repo}".replace("/", "--"), "refs")
            if cached := [ref.name for ref in refs.glob("*") if is_cached(f"{repo}@{ref.name}")]:
                warn(f"the Hub is out of reach; taking the revisions of {repo} that are cached")
                return cached
            raise
    commits = {ref.name: ref.target_commit for ref in listed.tags + listed.branches}
    if (main := commits.pop("main", None)) and commits and main not in commits.values():
        warn(f"{repo}: main is none of its tags and branches; to score it too, give {repo}@main")
    return list(commits) or ["main"]


def is_cached(name: str, cache_dir: Path | None = None) -> bool:
    """Whether a revision's weights have been downloaded, by us or by `transformers`."""
    look_up = need("huggingface_hub", "hub").try_to_load_from_cache
    repo, revision = parse(name)
    return any(isinstance(look_up(repo, file, cache_dir, revision), str) for file in WEIGHT_FILES)


def download_config(name: str, cache_dir: Path | None = None) -> Path:
    """The revision's folder, which is named by its commit."""
    repo, revision = parse(name)
    config = _fetch(repo, revision, "config.json", cache_dir)
    if not config:
        raise UserError(f"{name} is not a folder here, and the Hub has no config.json by that name")
    _fetch(repo, config.parent.name, "flatgpt.json", cache_dir)
    return config.parent


def download_weights(name: str, folder: Path, cache_dir: Path | None = None) -> None:
    """Into the folder that `download_config` gave. A revision may move meanwhile; a commit not."""
    repo, _ = parse(name)
    if any(_fetch(repo, folder.name, file, cache_dir) for file in WEIGHT_FILES):
        for shard in weight_files(folder):
            _fetch(repo, folder.name, shard.name, cache_dir)


def download_tokenizer(name: str, cache_dir: Path | None = None) -> Path:
    """A folder with a revision's tokenizer."""
    for path in [_fetch(*parse(name), file, cache_dir) for file in vocabulary.FILES]:
        if path and vocabulary.has_tokenizer(path.parent):
            return path.parent
    raise UserError(f"{name} has no byte-level BPE: no tokenizer.json, and no merges.txt")


def _fetch(repo: str, revision: str, file: str, cache_dir: Path | None) -> Path | None:
    """None if the revision has no such file."""
    client = need("huggingface_hub", "hub")
    name = f"{repo}@{revision}"
    with explained(f"{name} is not a folder here, and the Hub did not give it"):
        try:
            return Path(client.hf_hub_download(repo, file, revision=revision, cache_dir=cache_dir))
        except client.errors.EntryNotFoundError as error:
            # The client raises this too when it cannot reach the Hub. Then the file is missing only
            # if that was noted, or if an earlier download of the model did not bring it.
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if response is not None:
                missing = response.status_code == 404
            else:
                noted = client.try_to_load_from_cache(repo, file, cache_dir, revision)
                missing = noted or is_cached(name, cache_dir)
            if missing:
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


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's errors share no base class with its transport's
        raise UserError(f"{what}: {summary(error)}") from error


def has_any(name: str, files: Iterable[str]) -> bool:
    return any(_fetch(*parse(name), file, None) for file in files)


def patiently(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Retry with exponential backoff. The client does so by itself only for files."""
    for seconds in 1, 2, 4, 8, 16:
        try:
            return call(*args, **options)
        except OSError as error:
            if status(error) not in (429, 500, 502, 503, 504):
                raise
        time.sleep(seconds)
    return call(*args, **options)


def status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
