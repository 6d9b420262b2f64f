"""Upload a run's new checkpoints to a Hub repository, each under a tag that is its step.

Each checkpoint is a commit on `main`, and the last one brings the model card. A tag is made only
after its commit, so an upload that broke off is simply done again.
"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import checkpoint
from config import Parser, read_run
from core.console import say
from core.files import digest, read_json, read_versioned, write_json
from core.vocabulary import save_tokenizer
from errors import UserError, need, run_command
from hf import hub
from scoring import card
from scoring.results import Results


def export(saved: Path, folder: Path, run: str) -> None:
    """A checkpoint as others want it: safetensors, no optimizer state and no local path."""
    loaded = checkpoint.load(saved, allow_changed_code=True)  # the weights are only copied
    info = read_versioned(saved / checkpoint.INFO)
    context = loaded.model.config.context
    weights = {f"transformer.{n}": t.contiguous() for n, t in loaded.model.state_dict().items()}
    need("safetensors.torch", "hub").save_file(
        weights, folder / "model.safetensors", {"format": "pt"}
    )
    write_json(folder / "config.json", read_json(saved / "config.json") | {"n_ctx": context})
    save_tokenizer(loaded.tokenizer, folder, loaded.notes, context)
    write_json(folder / checkpoint.INFO, card.without_paths(info) | {"run": run})


def open_repository(api: Any, repo: str, run: str, public: bool) -> set[str]:
    """Make the repository, or see that it is this run's. Returns its tags."""
    try:
        api.create_repo(repo, private=not public)
        return set()
    except Exception as error:
        if hub.status_of(error) != 409:  # it exists
            raise
    with tempfile.TemporaryDirectory() as cache:
        info = hub.fetch(repo, "main", checkpoint.INFO, Path(cache))
        ours = info is not None and read_json(info).get("run") == run
        if not ours and hub.fetch(repo, "main", "config.json", Path(cache)):
            raise UserError(f"{repo} holds another model; choose another name")
    if public:
        api.update_repo_settings(repo, private=False)
    elif not ours and not api.repo_info(repo).private:
        raise UserError(f"{repo} exists and is public; give --public to publish there")
    return {ref.name for ref in api.list_repo_refs(repo).tags}


def publish(run: Path, repo: str, public: bool, results: Results) -> None:
    api, identity = need("huggingface_hub", "hub").HfApi(), digest(read_run(run)["id"])
    need("safetensors", "hub")
    saved = checkpoint.checkpoints(run)
    tags = open_repository(api, repo, identity, public)
    # An older step than the newest published would take `main` back in time.
    newest = max((int(tag) for tag in tags if tag.isdecimal()), default=-1)
    new, last = [step for step in saved if step > newest], max(saved)
    for step in new or [last]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if step == last:
                card.write(folder, saved[last], repo, results)
            if not new and _has_card(repo, folder / "README.md"):
                say(f"{repo} is up to date")
                return
            try:
                if new:
                    export(saved[step], folder, identity)
            except (UserError, OSError):
                if saved[step].exists():
                    raise
                say(f"{saved[step]} has been pruned meanwhile")
                continue
            title = f"Step {step}" if new else "Update the model card"
            commit = api.upload_folder(repo_id=repo, folder_path=folder, commit_message=title)
        if new:
            api.create_tag(repo, tag=str(step), revision=commit.oid)
        say(f"published {repo}@{step}" if new else f"updated the card of {repo}")


def _has_card(repo: str, readme: Path) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        theirs = hub.fetch(repo, "main", "README.md", Path(cache))
        return theirs is not None and theirs.read_bytes() == readme.read_bytes()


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
    if not (args.run / "run.json").is_file() or not checkpoint.checkpoints(args.run):
        raise UserError(f"{args.run} is not a run that has saved a checkpoint")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", args.repo):
        raise UserError(f"{args.repo} should have the form OWNER/NAME")
    if args.results and not args.results.is_file():
        raise UserError(f"{args.results}: no such file")
    results = Results(args.results or Path("results.json"))
    with hub.explained(f"cannot publish to {args.repo} (it takes a token from `hf auth login`)"):
        publish(args.run, args.repo, args.public, results)


if __name__ == "__main__":
    run_command(main)
