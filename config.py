"""Every setting, once: the flags and `--help` are made from these fields.

`make_settings` lays five layers over each other, and the last wins:

    the defaults here  <  the preset  <  --init  <  the run being resumed  <  the user's flags

The result is a request, in which a setting may still be unset (None). plan.py derives those from
the model and the corpus, and gives the training loop a `Plan`.
"""

from __future__ import annotations

import codecs
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from errors import UserError
from formats.run_files import ALWAYS, BY_LENGTH, BY_OUTCOME, IN_A_BRANCH, inherited, split_of_init
from support.flags import Flags, flag, flag_name, flag_values, sections

Presets = Mapping[str, Mapping[str, Any]]

RENAME = "give tables' fields our names, as in question=prompt answer=completion"
FINE_TUNING = {"optimizer": "adamw", "lr": 1e-4, "muon_lr": 5e-4}  # --init lays it over any preset
PRESETS: Presets = {
    "tiny": dict(
        n_layer=4, n_head=4, n_embd=128, context=128, tokenizer="bpe:2048", tokens_per_parameter=1.5
    ),
    "shakespeare": dict(
        n_layer=2, n_head=2, n_embd=96, n_inner=192, context=64, tokenizer="bytes", batch_size=24,
        steps=340, muon_lr=0.045, weight_decay=0.0, eval_every=0, val_tokens=2**17,
    ),
    "code": dict(
        n_layer=4, n_head=4, n_embd=256, context=256, tokenizer="bpe:8192", label_smoothing=0.1
    ),
    "gpt2_94m": dict(n_layer=12, n_head=10, n_embd=640, n_inner=2688),
    "gpt2_124m": dict(n_layer=12, n_head=12, n_embd=768),
    "gpt2_250m": dict(n_layer=16, n_head=16, n_embd=1024),
    "finetune": FINE_TUNING,
}  # fmt: skip

# A flag's `free` says when it may differ from a stored run's: see formats/run_files.py.


@dataclass(frozen=True)
class Reading(Flags):
    """How sources are read, the same for training, preparing and evaluating."""

    encoding: str = flag(
        "utf-8", "the encoding of text files and tables", group="reading sources", free=BY_OUTCOME
    )
    include: tuple[str, ...] = flag(
        (), "in folders, read only files like these, as in '*.py'", free=BY_OUTCOME
    )
    text_field: str = flag("", "the field that holds a row's text (default: text)", free=BY_OUTCOME)
    rename: tuple[str, ...] = flag((), RENAME, free=BY_OUTCOME)
    separator: str = flag(
        "", "cut text files into documents at this text; \\n is a line break", free=BY_OUTCOME
    )
    max_tokens: int = flag(0, "use at most N tokens of each source (0: all)", free=BY_OUTCOME)
    skip_documents: int = flag(0, "skip each source's first documents", free=BY_OUTCOME)

    # Not flags.
    n_shards: int | None = None  # of FineWeb
    # What formats/migrate.py has noted, so that a stored run finds its data unchanged.
    migrated: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown; try cp1252") from None
        if wrong := [pair for pair in self.rename if not all(pair.rpartition("="))]:
            raise UserError(f"--rename takes OLD=NEW, as in answer=completion, not {wrong[0]}")

    def for_validation(self) -> Reading:
        return replace(self, skip_documents=0)


@dataclass(frozen=True)
class Settings(Reading):
    preset: str = flag("tiny", "settings that override the defaults here", group="run", common=True)
    out: str = flag(
        "",
        "the run's folder; given again, it resumes (default: runs/PRESET)",
        common=True,
        free=ALWAYS,
    )
    init: str = flag("", "start from these weights: a checkpoint, a run or a Hub id", common=True)
    branch: str = flag(
        "", "go on from this checkpoint as its run would have, in a new --out", free=IN_A_BRANCH
    )
    allow_changed_code: bool = flag(
        False, "resume although the model's code has changed", free=ALWAYS
    )
    seed: int = flag(
        0,
        "fixes the initial weights, the order of the data and dropout",
        common=True,
        free=IN_A_BRANCH,
    )
    shortcuts: bool = flag(
        True,
        "use the chunked loss, the KV cache and the experts' grouped kernel; "
        "--no-shortcuts runs only the plain code",
        free=ALWAYS,
    )
    positions: str = flag(
        "random",
        "how a new model's position embeddings start; sinusoids make copying quicker to learn",
        choices=["random", "sinusoids"],
    )

    data: tuple[str, ...] = flag(
        ("stdlib",),
        "files, folders, prepared folders, hf:OWNER/NAME, stdlib or fineweb",
        group="data",
        common=True,
        free=BY_OUTCOME,
    )
    val: tuple[str, ...] = flag(
        (), "validation sources (default: part of --data)", common=True, free=BY_OUTCOME
    )
    keep_copies: bool = flag(
        False, "train on text even if it is also held out, as to test overfitting", free=BY_OUTCOME
    )
    weights: tuple[float, ...] = flag(
        (), "each source's share of the examples (default: by size)", above=0, free=IN_A_BRANCH
    )
    tokenizer: str = flag(
        None,
        "gpt2, bytes, bpe:N to learn one, a folder or a Hub id "
        "(default: that of --init, of tokenized data, or of the preset)",
        common=True,
    )
    add_tokens: tuple[str, ...] = flag((), "texts that each become one token", free=BY_OUTCOME)
    encoder: str = flag("", "the name of what makes the conditions, recorded in checkpoints")
    fineweb_shards: int = flag(
        None, "of 100M tokens each (default: what the job needs)", least=1, free=BY_OUTCOME
    )

    # Each of this section is the field of GPTConfig that has its name. --init decides them.
    n_layer: int = flag(None, "transformer blocks", group="model", least=1)
    n_head: int = flag(None, "attention heads in a block", least=1)
    n_embd: int = flag(None, "the width of the residual stream", least=1)
    n_inner: int = flag(
        None,
        "the width of the MLP or an expert (default: 4 x --n-embd, or the preset's ratio)",
        least=1,
    )
    context: int = flag(None, "tokens that the model sees at once", least=1, common=True)
    experts: int = flag(None, "mixture of experts: MLPs in a block (default: one, and no router)")
    experts_per_token: int = flag(None, "how many experts the router picks (default: 2)", least=1)
    slots: int = flag(None, "vectors that each one of a condition becomes (default: 1)", least=1)

    steps: int | None = flag(
        None,
        "optimizer steps (default: from the model and the corpus)",
        group="length",
        least=1,
        common=True,
        free=BY_OUTCOME,
    )
    epochs: float = flag(0.0, "epochs to train for, in place of --steps", free=BY_OUTCOME)
    tokens_per_parameter: float = flag(
        20.0, "sets the default length, up to 4 epochs", above=0, free=BY_OUTCOME
    )
    batch_size: int | None = flag(
        None,
        "a step's sequences, over all ranks (default: grows with the job)",
        least=1,
        common=True,
    )

    optimizer: str = flag(
        "muon",
        "muon: Muon for the blocks' matrices, AdamW for the rest; adamw: AdamW for all",
        group="optimizer",
        choices=["muon", "adamw"],
    )
    lr: float | None = flag(
        None,
        "AdamW's peak learning rate (default: falls with the width)",
        above=0,
        common=True,
        free=IN_A_BRANCH,
    )
    muon_lr: float = flag(0.02, "Muon's peak learning rate", above=0, free=IN_A_BRANCH)
    min_lr: float = flag(0.0, "where --lr ends; Muon's falls in proportion", free=IN_A_BRANCH)
    schedule: str = flag(
        "linear",
        "the learning rate after warm-up; wsd stays level until the last fifth",
        choices=["linear", "cosine", "constant", "wsd"],
        free=IN_A_BRANCH,
    )
    warmup_steps: int | None = flag(
        None, "steps over which the learning rate rises (default: 5% of all)", free=IN_A_BRANCH
    )
    betas: tuple[float, float] | None = flag(
        None,
        "AdamW's decay rates for the gradient's mean and its square "
        "(default: 0.9 0.95; beside Muon 0.8, and 0.99 for small steps)",
        below=1,
        free=IN_A_BRANCH,
    )
    weight_decay: float = flag(0.1, "decoupled weight decay, on matrices only", free=IN_A_BRANCH)
    clip: float = flag(1.0, "the gradient's largest norm (0: no clipping)", free=IN_A_BRANCH)
    dropout: float = flag(0.0, "the share of activations zeroed", below=1, free=IN_A_BRANCH)
    label_smoothing: float = flag(
        0.0, "the share of a target spread over all tokens", below=1, free=IN_A_BRANCH
    )

    curriculum: str = flag(
        "noop",
        "which examples each of ten stages samples from",
        group="curriculum",
        choices=["noop", "curriculum", "anticurriculum", "sequential", "hybrid"],
    )
    difficulty: str = flag(
        "rarity", "how a curriculum ranks the examples", choices=["rarity", "entropy", "loss"]
    )
    extra_epochs: float = flag(0.0, "epochs of all the data after the last stage", free=IN_A_BRANCH)

    eval_every: int | None = flag(
        None,
        "steps between validations (0: only the last; default: about ten a run)",
        group="validation and checkpoints",
        free=ALWAYS,
    )
    val_tokens: int | None = flag(
        None,
        "the size of the fixed validation sample (default: two steps' worth, at least 16384)",
        least=1,
        free=IN_A_BRANCH,
    )
    best: str = flag("val_loss", "the score that picks the best checkpoint", free=IN_A_BRANCH)
    save_every: int | None = flag(
        None,
        "steps between checkpoints, besides the last and each new best (default: --eval-every)",
        free=ALWAYS,
    )
    keep: int = flag(0, "keep only the N newest checkpoints, and the best (0: all)", free=ALWAYS)
    keep_state: int = flag(
        0, "keep every Nth checkpoint with its optimizer state, to branch from", free=ALWAYS
    )
    log_every: int = flag(10, "steps between lines of metrics.jsonl", least=1, free=ALWAYS)
    track: str = flag(
        "none", "also send the metrics there", choices=["none", "tensorboard", "wandb"], free=ALWAYS
    )

    device: str = flag(
        "auto", "cuda, mps or cpu; auto takes the first", group="machine", common=True, free=ALWAYS
    )
    precision: str = flag(
        "auto",
        "auto is bf16 where it is native, fp16 on older CUDA GPUs, and else fp32",
        choices=["auto", "fp32", "bf16", "fp16"],
        free=ALWAYS,
    )
    micro_batch: int = flag(
        0, "sequences that a rank computes at once (0: as many as fit)", free=ALWAYS
    )
    compile: bool | None = flag(
        None, "use torch.compile (default: for a long job of whole windows, on CUDA)", free=ALWAYS
    )
    cuda_graphs: bool = flag(
        False,
        "for small steps: compile the whole model, and replay it as a CUDA graph",
        free=ALWAYS,
    )
    shard: bool = flag(False, "FSDP: spread weights and optimizer over the ranks", free=ALWAYS)
    activation_checkpointing: bool = flag(
        False, "save memory by computing each block twice", free=ALWAYS
    )

    # Not flags.
    preset_tokenizer: str = "gpt2"  # for text, where nothing else brings one
    resumed: str = ""  # the folder of the stored run that these settings go on with
    max_context: int = 0  # how far the context may grow, to fit the training rows
    derived: tuple[str, ...] = ()  # those of BY_LENGTH that a rule decides
    resumed_steps: int = 0  # the stored run's whole length, unless a new one is asked for

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "out", str(self.out or f"runs/{self.preset}"))  # it is frozen
        if self.weights and len(self.weights) != len(self.data):
            raise UserError(f"--weights needs one number for each of the {len(self.data)} sources")

    @property
    def reading(self) -> Reading:
        flags = flag_values(self, Reading)
        return Reading(**flags, n_shards=self.fineweb_shards, migrated=self.migrated)

    @property
    def origin(self) -> str:
        """Where the weights come from; "" for a new model. Once saved, a run needs no other."""
        return self.resumed or self.branch or self.init

    @staticmethod
    def migrate(settings: dict[str, Any], run: Path, flags: dict[str, Any]) -> None:
        """A recipe's subclass adds to a stored run's `settings` what format 1 kept elsewhere."""


SHAPE = [f.name for f in sections(Settings)["model"]]
FREE = {f.name for f in fields(Settings) if f.metadata.get("free") == ALWAYS}


def make_settings(presets: Presets = PRESETS, kind: Any = Settings, **flags: Any) -> Any:
    """Settings from flags, named as the fields are. The first preset is the default. A recipe
    with flags of its own gives its subclass of Settings as `kind`."""
    default = "finetune" if flags.get("init") and "finetune" in presets else next(iter(presets))
    name = flags.get("preset", default)
    if name not in presets:
        raise UserError(f"--preset {name} is unknown; choose from {', '.join(presets)}")
    if flags.get("steps") and flags.get("epochs"):
        raise UserError("give --steps or --epochs, not both")

    values = {"preset": name, "out": f"runs/{name}", **presets[name]}
    values["preset_tokenizer"] = values.pop("tokenizer", "gpt2")
    if "tokens_per_parameter" in flags:  # the preset's steps would win over it
        values["steps"] = None
    if flags.get("n_embd") and values.keys() >= {"n_embd", "n_inner"}:  # keep the preset's ratio
        values["n_inner"] = round(values["n_inner"] * flags["n_embd"] / values["n_embd"])
    if flags.get("init"):
        values |= FINE_TUNING | dict.fromkeys(SHAPE) | {"encoder": ""}  # its model decides them
        values |= split_of_init(flags["init"], (values | flags).get("data", Settings.data))
    elif "context" not in flags:
        values["max_context"] = 1024
    stored = inherited(Path(flags.get("out", values["out"])), flags, kind)
    values |= {f.name: stored[f.name] for f in fields(kind) if f.name in stored}
    values |= flags
    derived = [n for n in BY_LENGTH if values.get(n) is None or n in stored.get("derived", [])]
    return kind(**values | {"derived": [name for name in derived if name not in flags]})


def without_effect(given: Collection[str], s: Settings) -> set[str]:
    """A sentence for each of the given flags that the other settings would leave unused."""
    cases = {
        "tokens_per_parameter": ("beside --steps or --epochs", s.steps or s.epochs),
        "muon_lr": ("without --optimizer muon", s.optimizer != "muon"),
        "min_lr": ("under --schedule constant", s.schedule == "constant"),
        "experts_per_token": ("without --experts", s.experts == 0),
        "difficulty": ("without --curriculum", s.curriculum == "noop"),
        "positions": ("under --init", s.init),
    }
    return {
        f"{flag_name(name)} has no effect {when}; leave it out"
        for name, (when, is_unused) in cases.items()
        if name in given and is_unused
    }
