"""Upload a run's new checkpoints to a Hub repository, each under a tag that is its step.

Each checkpoint is one commit on `main`, with the model card. It is made on the parent that was
seen, so that nobody else's commit is lost. Its tag comes after it; if that broke off, the next call
makes it. A model that is not GPT-2 is uploaded with its source: model.py, and what that imports.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import checkpoint
from checkpoint import GENERATION, INFO, WEIGHTS, load_tensors, save_generation_config
from config import FREE, Settings
from devices import parameter_counts
from errors import UserError, need, run_command, summary
from formats.run_files import checkpoints, read_metrics, read_run
from hf.hub import patiently, status
from scoring.results import Results, cells, hash_weights
from support.console import count, say
from support.files import digest, read_json, read_versioned, write_json
from support.flags import Parser, flag_name, flag_values
from training import plots

_SAME_AT_EVERY_STEP = {"config.json", GENERATION, "tokenizer.json", "tokenizer_config.json"}
_REMEDIES: dict[int | None, str] = {
    401: "it takes a token from `hf auth login`",
    403: "it takes a token that may write there",
    412: "somebody has committed there meanwhile, so give the same command again",
}


def export(saved: Path, folder: Path, run_id: str) -> None:
    """A checkpoint as others want it: safetensors, no optimizer state and no local path."""
    weights = {
        name: tensor.contiguous().clone() for name, tensor in load_tensors(saved / WEIGHTS).items()
    }
    safetensors = need("safetensors.torch", "hub")
    safetensors.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copy(saved / name, folder)
    for source in saved.glob("*.py"):
        shutil.copy(source, folder)
    save_generation_config(folder, read_json(saved / "config.json"))
    write_json(folder / INFO, without_paths(read_versioned(saved / INFO)) | {"run": run_id})


class Repository(NamedTuple):
    commit: str  # main's
    step: int  # 0 if it has no model yet
    names: set[str]  # of its files
    readme: str


def open_repository(api: Any, repo: str, run: Path, public: bool) -> Repository:
    """Make the repository, or see that it is this run's to write to."""
    patiently(api.create_repo, repo, private=True, exist_ok=True)
    info = patiently(api.repo_info, repo)
    names = {file.rfilename for file in info.siblings}

    def fetch(name: str) -> Path:
        return Path(api.hf_hub_download(repo, name, revision=info.sha))

    published, step = read_json(fetch(INFO)) if INFO in names else {}, 0
    if others := sorted(names - {"README.md", ".gitattributes"}):
        if published.get("run") != run_id(run):
            raise UserError(
                f"{repo} holds another model or files, such as {others[0]}; choose another name"
            )
        step, loss = published["metrics"]["step"], published["metrics"]["loss"]
        if (step, loss) not in [(m["step"], m.get("loss")) for m in read_metrics(run)]:
            raise UserError(
                f"{repo} has step {step} from another copy of this run; choose another name"
            )
    elif not public and not info.private:
        raise UserError(f"{repo} exists and is public; give --public to publish there")
    kind = read_json(max(checkpoints(run).items())[1] / "config.json")["model_type"]
    if "config.json" in names and read_json(fetch("config.json")).get("model_type") != kind:
        raise UserError(f"the config.json of {repo} is not of this model's type, {kind}; fix that")
    readme = fetch("README.md").read_bytes().decode() if "README.md" in names else ""
    return Repository(info.sha, step, names, readme)


def run_id(run: Path) -> str:
    return digest(read_run(run)["id"])


def commit(repo: str, folder: Path, title: str, parent: str) -> str:
    """Returns the new commit. The client makes none if no file has changed."""
    client = need("huggingface_hub", "hub")
    files = [client.CommitOperationAdd(path.name, path) for path in folder.iterdir()]
    made = client.HfApi().create_commit(repo, files, commit_message=title, parent_commit=parent)
    return made.oid


def publish(run: Path, repo: str, public: bool, results: Results) -> None:
    api = need("huggingface_hub", "hub").HfApi()
    parent, published, names, readme = open_repository(api, repo, run, public)
    tags = {tag.name for tag in patiently(api.list_repo_refs, repo).tags}
    if sources := sorted({path.name for path in run.glob("step-*/*.py")}):
        say(f"this model is not GPT-2, so its source is uploaded too: {', '.join(sources)}")
    # An older step than main's would take it back in time.
    saved = {step: folder for step, folder in checkpoints(run).items() if step >= published}
    if taken := [step for step in saved if step > published and str(step) in tags]:
        raise UserError(f"{repo} has a tag {taken[0]} that is not this run's step; rename that tag")
    if published and str(published) not in tags:
        patiently(api.create_tag, repo, tag=str(published), revision=parent, exist_ok=True)

    for step, source in saved.items():
        if published == step < max(saved):
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                if step > published:
                    export(source, Path(folder), run_id(run))
                    for name in names & _SAME_AT_EVERY_STEP:  # the owner may have edited it
                        Path(folder, name).unlink()
                write_card(Path(folder), source, repo, results, readme)
            except (UserError, OSError):
                if source.exists():
                    raise
                say(f"{source} has been pruned meanwhile")
                continue

            title = f"Step {step}" if step > published else "Update the model card"
            parent = patiently(commit, repo, Path(folder), title, parent)
        if step > published:
            patiently(api.create_tag, repo, tag=str(step), revision=parent, exist_ok=True)
            say(f"published {repo}@{step}")
    if public:  # last, since it cannot be undone for those who have looked
        api.update_repo_settings(repo, private=False)
    say(f"{repo} is up to date")


# A model card: a run's settings, curve and scores, with nothing of the machine that it ran on.

BEGIN = "<!-- flatgpt writes from here; text outside these markers is left alone -->"
END = "<!-- flatgpt writes up to here -->"


def without_paths(value: Any, key: str = "") -> Any:
    """Anything from JSON, with only the last name of each path. --tokenizer is stored as it was
    typed, and from another folder a relative path cannot be told from a Hub id, so cut it too."""
    if isinstance(value, dict):
        return {key: without_paths(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value
    is_path = key == "tokenizer" or os.path.isabs(value) or os.path.exists(value)
    return Path(value).name if is_path else value


def write_card(folder: Path, last: Path, repo: str, results: Results, readme: str) -> None:
    """README.md and curve.png, for a run up to its checkpoint `last`. Of the `readme` that the
    repository has, only what lies between our markers is replaced."""
    run = last.parent
    loaded = checkpoint.load(last, allow_changed_code=True)  # it is only counted and hashed
    metrics = checkpoint.peek(last, "metrics")
    header = curve = ""
    usage = f"flatgpt loads it by the name `{repo}`."
    described = read_json(last / "config.json")
    trust = ", trust_remote_code=True" * ("auto_map" in described)
    if trust or described["model_type"] == "gpt2":
        header = "library_name: transformers\npipeline_tag: text-generation\n"
        if not loaded.model.config.condition_width and "recipe" not in loaded.notes:
            prompt = [{"role": "user", "content": "Hello!"}] if loaded.notes.get("chat") else "Once"
            usage = (
                "```python\nfrom transformers import pipeline\n\n"
                f"print(pipeline('text-generation', {repo!r}{trust})({prompt!r}))\n```"
            )
    if find_spec("matplotlib"):
        plots.draw_run(run, folder / "curve.png")
        curve = "![Training and validation loss](curve.png)"
    parts = [
        BEGIN,
        f"A model of {parameter_counts(loaded.model)[0]:,} parameters, trained with flatgpt on "
        f"{count(metrics['tokens'])} tokens. "
        f"Each tag is a step of the run, and `main` is step {metrics['step']}.",
        usage,
        curve,
        _table("Training", _validations(run, metrics["step"])),
        _table("Scores", _scores(results, hash_weights(loaded.model))),
        _table("Settings", _settings(run)),
        END,
    ]
    ours = "\n\n".join(filter(None, parts))
    readme = readme or f"---\n{header}tags:\n- flatgpt\n---\n\n# {Path(repo).name}\n"
    # The innermost pair, so that a marker which the owner has deleted costs none of their text.
    marked = re.search(f"{BEGIN}((?!{BEGIN}).)*?{END}", readme, re.DOTALL)
    text = readme.replace(marked[0], ours) if marked else f"{readme}\n{ours}\n"
    (folder / "README.md").write_bytes(text.encode())


def _validations(run: Path, last_step: int) -> list[dict[str, Any]]:
    """About twenty, counted from the last."""
    validated = [m for m in read_metrics(run) if "val_loss" in m and m["step"] <= last_step]
    return [
        {
            "Step": m["step"],
            "Tokens": count(m["tokens"]),
            "Validation loss": f"{m['val_loss']:.4f}",
            "Bits per byte": f"{m['val_bits_per_byte']:.4f}",
            "Top-1": f"{m['val_top1']:.4f}",
        }
        for m in reversed(validated[:: -1 - len(validated) // 20])
    ]


def _scores(results: Results, weights: str) -> list[dict[str, Any]]:
    """Of these very weights and their own code, under whatever name they were scored."""
    by_text = {
        name: record
        for _, name, curve in results.curves()
        for record in curve.values()
        if record.get("weights") == weights and "allow_changed_code" not in record["protocol"]
    }
    return [
        {"Text": name if re.fullmatch(r"hf:\S+", name) else Path(name).name} | cells(record)
        for name, record in by_text.items()
    ]


def _settings(run: Path) -> list[dict[str, Any]]:
    return [
        {
            "Flag": flag_name(name),
            "Value": " ".join(map(str, value)) if isinstance(value, list) else value,
        }
        for name, value in without_paths(read_run(run)["settings"]).items()
        if name in flag_values(Settings()).keys() - FREE and (value or name == "seed")
    ]


def _table(title: str, rows: Sequence[dict[str, Any]]) -> str:
    if not rows:
        return ""
    header = dict.fromkeys(chain(*rows))
    body = [[row.get(key, "") for key in header] for row in rows]
    text = f"## {title}\n"
    for line in [header, ["---"] * len(header), *body]:
        # Names are text, never Markdown.
        shown = [re.sub(r"[\\`*_\[\]<>|&~$@:]", r"\\\g<0>", " ".join(str(c).split())) for c in line]
        text += f"\n| {' | '.join(shown)} |"
    return text


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder")
    add("repo", metavar="OWNER/NAME", help="the repository, which is made if need be")
    add("--public", action="store_true", help="let everybody see it (default: private)")
    add(
        "--results", type=Path, metavar="FILE",
        help="scores for the model card, from eval_revisions.py (default: results.json)",
    )  # fmt: skip
    args = parser.parse_args(argv)
    if not read_run(args.run) or not checkpoints(args.run):
        raise UserError(f"{args.run} is not a run that has saved a checkpoint")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", args.repo):
        raise UserError(f"{args.repo} should have the form OWNER/NAME")
    if args.results and not args.results.is_file():
        raise UserError(f"{args.results}: no such file")
    try:
        publish(args.run, args.repo, args.public, Results(args.results or Path("results.json")))
    except UserError:
        raise
    except Exception as error:  # the client's errors share no base class with its transport's
        remedy = _REMEDIES.get(status(error), "the same command goes on where this stopped")
        raise UserError(f"cannot publish to {args.repo} ({summary(error)}); {remedy}") from error


if __name__ == "__main__":
    run_command(main)
