"""Models on the Hugging Face Hub: their revisions and their files. No code is ever downloaded."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from core import vocabulary
from core.console import warn
from errors import UserError, need, summary
from hf.layouts import WEIGHT_FILES, weight_files

PAUSES = [1, 5, 30, 90, 180]  # seconds


def parse(name: str) -> tuple[str, str]:
    repo, _, revision = name.partition("@")
    return repo, revision or "main"


def revisions(repo: str) -> list[str]:
    """Tags and branches, in no order. `main` mostly repeats one, so it counts only when alone."""
    hub = need("huggingface_hub", "hub")
    with explained(f"cannot list the revisions of {repo} (one can be named, as in {repo}@main)"):
        try:
            refs = _patiently(lambda: hub.list_repo_refs(repo))
        except Exception as error:
            if status_of(error) or not (cached := _cached_revisions(repo)):
                raise
            warn(f"the Hub is out of reach; taking the revisions of {repo} that are cached")
            return cached
    commits = {ref.name: ref.target_commit for ref in refs.tags + refs.branches}
    if (main := commits.pop("main", None)) and commits and main not in commits.values():
        warn(f"{repo}: main is none of its tags and branches; to score it too, give {repo}@main")
    return list(commits) or ["main"]


def _cached_revisions(repo: str) -> list[str]:
    constants = need("huggingface_hub.constants", "hub")
    refs = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]), "refs")
    return [ref.name for ref in refs.glob("*") if is_cached(f"{repo}@{ref.name}")]


def is_cached(name: str, cache_dir: Path | None = None) -> bool:
    """Whether a revision's weights have been downloaded, by us or by `transformers`."""
    look_up, (repo, revision) = need("huggingface_hub", "hub").try_to_load_from_cache, parse(name)
    return any(isinstance(look_up(repo, f, cache_dir, revision), str) for f in WEIGHT_FILES)


def commit_of(name: str) -> str:
    """The commit that a revision points to now or, offline, did when it was downloaded."""
    with explained(f"cannot find {name}"):
        if config := fetch(*parse(name), "config.json", None):
            return config.parent.name
    raise UserError(f"cannot find {name}: the Hub has no config.json by that name")


def download_weights(name: str, folder: Path, cache_dir: Path | None = None) -> None:
    """Into the folder that `download_config` gave, which is named by its commit. A revision may
    move while its files are fetched; a commit cannot."""
    repo = parse(name)[0]
    with explained(f"{name} is not a folder here, and the Hub did not give it"):
        if any(fetch(repo, folder.name, file, cache_dir) for file in WEIGHT_FILES):
            for shard in weight_files(folder):
                fetch(repo, folder.name, shard.name, cache_dir)


def download_tokenizer(name: str, cache_dir: Path | None = None) -> Path:
    """A folder with a revision's tokenizer or, if it has none, with that of main."""
    repo, revision = parse(name)
    with explained(f"{name} is not a folder here, and the Hub did not give it"):
        found = [fetch(repo, revision, file, cache_dir) for file in vocabulary.FILES]
    folders = [path.parent for path in found if path]
    if folders and vocabulary.has_tokenizer(folders[0]):
        return folders[0]
    if revision == "main":
        raise UserError(f"{name} has no byte-level BPE: no tokenizer.json, and no merges.txt")
    download_config(name, cache_dir)  # so the revision exists
    warn(f"{name} has no tokenizer files; using those of {repo}@main")
    return download_tokenizer(repo, cache_dir)


def download_config(name: str, cache_dir: Path | None = None) -> Path:
    with explained(f"{name} is not a folder here, and the Hub did not give it"):
        if config := fetch(*parse(name), "config.json", cache_dir):
            fetch(parse(name)[0], config.parent.name, "flatgpt.json", cache_dir)
            return config.parent
    raise UserError(f"{name} is not a folder here, and the Hub has no config.json by that name")


def fetch(repo: str, revision: str, file: str, cache_dir: Path | None) -> Path | None:
    hub = need("huggingface_hub", "hub")
    request = partial(hub.hf_hub_download, repo, file, revision=revision, cache_dir=cache_dir)
    try:
        return Path(_patiently(request))
    except hub.errors.LocalEntryNotFoundError as error:
        # Not reaching the Hub does not show that there is no such file. A mirror's plain 404 does,
        # and so does an earlier download of the model that did not bring it.
        if status_of(error) == 404 or (
            not status_of(error) and is_cached(f"{repo}@{revision}", cache_dir)
        ):
            return None
        if hub.try_to_load_from_cache(repo, file, cache_dir, revision) is None:
            raise
        return None
    except hub.errors.EntryNotFoundError:
        return None


def _patiently(request: Callable[[], Any]) -> Any:
    """The Hub counts requests over five minutes, and answers 429 to those beyond its limit."""
    for seconds in PAUSES:
        try:
            return request()
        except Exception as error:
            if status_of(error) != 429:
                raise
        warn(f"the Hub asks for fewer requests; trying again in {seconds} s")
        time.sleep(seconds)
    return request()


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error; None if no answer came."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return getattr(response, "status_code", None)


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's errors share no base class with its transport's
        raise UserError(f"{what}: {summary(error)}") from error
