"""The files of a folder that could be the user's data: not its junk, and not its secrets."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

from errors import UserError, summary
from ingest.store import META
from ingest.textfiles import is_dataset
from support.console import Skipped

_PRIVATE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519).*|_netrc|htpasswd|kubeconfig|wp-config\.php"
    r"|.*\.(pem|key|ppk|p8|p12|pfx|jks|keystore|kdbx|ovpn|env|tfvars|tfstate)(\..*)?"
    r"|(.*(?<!_of)_)?(credentials?|secrets?|passwords?|token|(api|access|root)?keys?)"
    r"(\.txt|\.csv|\.json)?"
    r"|.*(credential|secret|service.?account).*\.(json|ya?ml|toml|ini|cfg|conf|properties|xml)"
)
_PRIVATE_FOLDERS = {"secrets", ".ssh", ".aws", ".gnupg", ".kube"}
_NOT_TEXT = ("__pycache__", "node_modules", "site-packages")


def walk(
    folder: Path, skipped: Skipped, unwanted: tuple[str, ...] = (), ignored: Collection[Path] = ()
) -> Iterator[Path]:
    """Every file and `datasets` folder that could be the user's data."""
    if (folder / ".git").exists():
        ignored = _ignored_by_git(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = folder / entry.name
        if entry.name.startswith("."):
            skipped.add("hidden files and folders", path)
        elif entry.name == "results.json" or _is_output(path):
            skipped.add("runs, results and prepared corpora", path)
        elif path in ignored:
            skipped.add("files and folders that git ignores", path)
        elif reason := why_not_data(path):
            skipped.add(reason, path)
        elif path.is_file() or is_dataset(path):
            yield path
        elif not entry.is_dir(follow_symlinks=False):
            skipped.add("links to folders and special files", path)
        elif entry.name not in unwanted:
            yield from walk(path, skipped, unwanted, ignored)


def why_not_data(path: Path) -> str:
    """A link is judged by its target too. Hidden files, such as .netrc, count as private."""
    if path.is_dir():
        is_cache = path.name in _NOT_TEXT or _holds(path, "pyvenv.cfg", "conda-meta")
        return "virtual environments and caches" * is_cache
    if path.name == "dataset_dict.json":
        return "lists of a data set's splits"
    paths = [path, Path(os.path.realpath(path))] if path.is_symlink() else [path]
    return "files of keys and credentials" * any(
        p.name[:1] == "." or _PRIVATE.fullmatch(p.name.lower()) or p.parent.name in _PRIVATE_FOLDERS
        for p in paths
    )


def _ignored_by_git(root: Path) -> set[Path]:
    # A repository from elsewhere can name a program as its fsmonitor, which git would run.
    ask = (
        "git -c core.fsmonitor=false ls-files -z --others --ignored --exclude-standard --directory"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env["GIT_CEILING_DIRECTORIES"] = str(root.resolve().parent)  # this repository, or none
    try:
        listed = subprocess.run(ask.split(), cwd=root, env=env, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        why = os.fsdecode(getattr(error, "stderr", b"")).strip() or summary(error)
        raise UserError(
            f"git cannot say which files of {root} it ignores, and they may be private ({why}); "
            "fix that, or name the folders inside it"
        ) from error
    return {root / name for name in os.fsdecode(listed.stdout).split("\0") if name}


def _holds(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _is_output(folder: Path) -> bool:
    """Ours. Read as text, it would change the data of the very run that it belongs to."""
    is_described = folder.is_dir() and _holds(folder, "run.json", META, "sweep.json")
    return is_described and _holds(folder, "metrics.jsonl", "tokens.bin", "sweep.txt")
