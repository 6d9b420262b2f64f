"""Upload a run's new checkpoints to a Hub repository, each under a tag that is its step.

Each checkpoint is a commit on `main`, and the last one brings the model card. A tag is made only
after its commit, so an upload that broke off is simply done again.
"""

import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from checkpoint import INFO, WEIGHTS, load_tensors
from config import Parser, read_run
from core.console import say
from core.files import checkpoints, digest, read_json, read_versioned, write_json
from errors import UserError, need, run_command
from hf import hub
from scoring import card
from scoring.results import Results


def export(saved: Path, folder: Path, run_id: str) -> None:
    """A checkpoint as others want it: safetensors, no optimizer state and no local path."""
    weights = {name: tensor.contiguous() for name, tensor in load_tensors(saved / WEIGHTS).items()}
    safetensors = need("safetensors.torch", "hub")
    safetensors.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copy(saved / name, folder)
    write_json(folder / INFO, card.without_paths(read_versioned(saved / INFO)) | {"run": run_id})


def open_repository(api: Any, repo: str, run_id: str, public: bool) -> None:
    """Make the repository, or see that it is empty or this run's."""
    api.create_repo(repo, private=True, exist_ok=True)
    if api.file_exists(repo, "config.json"):
        info = api.file_exists(repo, INFO) and api.hf_hub_download(repo, INFO, force_download=True)
        if not info or read_json(Path(info)).get("run") != run_id:
            raise UserError(f"{repo} holds another model; choose another name")
    elif not public and not api.repo_info(repo).private:
        raise UserError(f"{repo} exists and is public; give --public to publish there")
    if public:
        api.update_repo_settings(repo, private=False)


def publish(run: Path, repo: str, public: bool, results: Results) -> None:
    api = need("huggingface_hub", "hub").HfApi()
    run_id = digest(read_run(run)["id"])
    open_repository(api, repo, run_id, public)
    # An older step than the newest published would take `main` back in time.
    tags = [int(tag.name) for tag in api.list_repo_refs(repo).tags if tag.name.isdecimal()]
    saved = checkpoints(run)
    new = [step for step in saved if step > max(tags, default=0)]
    for step in new or [max(saved)]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                if new:
                    export(saved[step], Path(folder), run_id)
                if step == max(saved):
                    card.write(Path(folder), saved[step], repo, results)
            except (UserError, OSError):
                if saved[step].exists():
                    raise
                say(f"{saved[step]} has been pruned meanwhile")
                continue
            # The client makes no commit if no file has changed.
            title = f"Step {step}" if new else "Update the model card"
            commit = api.upload_folder(repo_id=repo, folder_path=folder, commit_message=title)
        if new:
            api.create_tag(repo, tag=str(step), revision=commit.oid)
            say(f"published {repo}@{step}")
    say(f"{repo} is up to date")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder")
    add("repo", metavar="OWNER/NAME", help="the repository, which is made if need be")
    add("--public", action="store_true", help="let everybody see it (default: private)")
    add(
        "--results", type=Path, metavar="FILE",
        help="scores for the card, from eval_revisions.py (default: results.json)",
    )  # fmt: skip
    args = parser.parse_args(argv)
    if not read_run(args.run) or not checkpoints(args.run):
        raise UserError(f"{args.run} is not a run that has saved a checkpoint")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", args.repo):
        raise UserError(f"{args.repo} should have the form OWNER/NAME")
    if args.results and not args.results.is_file():
        raise UserError(f"{args.results}: no such file")
    with hub.explained(f"cannot publish to {args.repo} (it takes a token from `hf auth login`)"):
        publish(args.run, args.repo, args.public, Results(args.results or Path("results.json")))


if __name__ == "__main__":
    run_command(main)
