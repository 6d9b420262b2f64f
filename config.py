"""Every setting, once: the flags and `--help` are made from these fields.

A value comes from the first of: the user, the run being resumed, the model given to `--init`, the
preset, the default written here. A default of None leaves it open, for a rule in plan.py.
"""

from __future__ import annotations

import codecs
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, TypedDict

from errors import UserError

Presets = Mapping[str, Mapping[str, Any]]

# Raised whenever the same settings come to compute something else; docs/install.md has the list.
RULES = 2

# Also laid over any other preset by --init.
FINE_TUNING = {"optimizer": "adamw", "lr": 1e-4, "muon_lr": 5e-4}
PRESETS: Presets = {
    "tiny": dict(
        n_layer=4, n_head=4, n_embd=128, context=128, tokenizer="bpe:2048", tokens_per_parameter=1.5
    ),
    "shakespeare": dict(
        n_layer=2, n_head=2, n_embd=128, n_inner=256, context=64, tokenizer="bytes",
        batch_size=24, steps=300, muon_lr=0.03, eval_every=0, val_tokens=2**17,
    ),
    "code": dict(
        n_layer=4, n_head=4, n_embd=256, context=256, tokenizer="bpe:8192", label_smoothing=0.1
    ),
    "gpt2_94m": dict(n_layer=12, n_head=10, n_embd=640, n_inner=2688),
    "gpt2_124m": dict(n_layer=12, n_head=12, n_embd=768),
    "gpt2_250m": dict(n_layer=16, n_head=16, n_embd=1024),
    "finetune": FINE_TUNING,
}  # fmt: skip


def flag(default: Any, help: str, **details: Any) -> Any:
    """A field that is also a flag. Details: `choices`, `least`, `above`, `most` and `below` bound
    the value. In --help, `group` opens a section, and `by_preset` hides the default."""
    return field(default=default, metadata={"help": help, **details})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_values(settings: Any, kind: Any = None) -> dict[str, Any]:
    """The fields of a dataclass that are flags; with `kind`, only those that it has too."""
    return {f.name: getattr(settings, f.name) for f in fields(kind or settings) if f.metadata}


def check_flags(settings: Any) -> None:
    """Numbers are finite and not negative, and everything is within its field's bounds."""
    for f in fields(settings):
        bounds, given = {"least": 0, **f.metadata}, getattr(settings, f.name)
        for value in given if isinstance(given, tuple) else [given]:
            problem = ""
            if value not in bounds.get("choices", [value]):
                problem = "one of " + ", ".join(map(str, bounds["choices"]))
            elif not isinstance(value, int | float):
                continue
            elif not math.isfinite(value) or value < bounds["least"]:
                problem = f"a number of at least {bounds['least']}"
            elif value <= bounds.get("above", -math.inf):
                problem = f"above {bounds['above']}"
            elif value >= bounds.get("below", math.inf):
                problem = f"below {bounds['below']}"
            elif value > bounds.get("most", math.inf):
                problem = f"at most {bounds['most']}"
            if problem:
                raise UserError(f"{flag_name(f.name)} must be {problem}, not {value}")


@dataclass(frozen=True)
class Reading:
    """How sources are read, the same for training, preparing and evaluating."""

    encoding: str = flag("utf-8", "the encoding of text files and tables", group="reading sources")
    include: tuple[str, ...] = flag((), "in folders, read only files like these, as in '*.py'")
    text_field: str = flag("text", "the field or column that holds a row's text")
    max_tokens: int = flag(0, "use at most this many tokens of each source (0: all)")
    skip_documents: int = flag(0, "pass over each source's first documents")

    _: KW_ONLY
    separator: str = flag("", "cut text files into documents at this text; \\n is a line break")

    # Not flags.
    rules: int = RULES  # a run keeps those that it began with
    from_field: bool = False  # --text-field was given, though perhaps as its default

    @property
    def names_field(self) -> bool:
        return self.from_field or self.text_field != "text"

    def key(self) -> dict[str, Any]:
        """For fingerprints, which a flag must not change until it is used."""
        return {n: v for n, v in flag_values(self, Reading).items() if v or n != "separator"}

    def __post_init__(self) -> None:
        check_flags(self)
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UserError(
                f"--encoding {self.encoding} is unknown; try utf-16 or cp1252"
            ) from None


@dataclass(frozen=True)
class Settings(Reading):
    preset: str = flag("tiny", "the settings to start from", group="run")
    out: str = flag("", "the run's folder; given again, it resumes (default: runs/PRESET)")
    init: str = flag("", "start from these weights: a checkpoint, a run or a Hub id")
    seed: int = flag(0, "fixes the initial weights, the order of the data and dropout")

    data: tuple[str, ...] = flag(
        ("stdlib",),
        "files, folders, prepared folders, hf:OWNER/NAME, stdlib or fineweb",
        group="data",
    )
    weights: tuple[float, ...] = flag(
        (), "each source's share of the draws (else by size)", above=0
    )
    val: tuple[str, ...] = flag((), "validation sources (default: documents held out of --data)")
    tokenizer: str = flag(
        "gpt2", "gpt2, bytes, bpe:N to learn one, a folder or a Hub id", by_preset=True
    )
    add_tokens: tuple[str, ...] = flag((), "texts that each become one token")
    encoder: str = flag("", "the name of what makes the conditions, recorded in checkpoints")

    n_layer: int = flag(12, "transformer blocks", group="model", least=1, by_preset=True)
    n_head: int = flag(12, "attention heads in a block", least=1, by_preset=True)
    n_embd: int = flag(768, "the width of the residual stream", least=1, by_preset=True)
    n_inner: int | None = flag(
        None, "the width of the MLP or of one expert (default: 4 x --n-embd)", least=1
    )
    context: int = flag(1024, "tokens that the model sees at once", least=1, by_preset=True)
    dropout: float = flag(0.0, "the share of activations zeroed in training", below=1)
    experts: int = flag(0, "mixture of experts: MLPs in a block (0: one, and no router)")
    experts_per_token: int = flag(2, "how many experts the router picks", least=1)
    slots: int = flag(1, "learned vectors that each vector of a condition becomes", least=1)

    steps: int | None = flag(
        None, "optimizer steps (default: from the model and the corpus)", group="length", least=1
    )
    epochs: float = flag(0.0, "passes over the data, in place of --steps")
    tokens_per_parameter: float = flag(20.0, "sets the default length, up to 4 passes", above=0)
    batch_size: int | None = flag(
        None, "sequences in a step, over all ranks (default: grows with the job)", least=1
    )

    optimizer: str = flag(
        "muon",
        "muon: Muon for the blocks' matrices, AdamW for the rest; adamw: AdamW for all",
        group="optimizer",
        choices=["muon", "adamw"],
    )
    lr: float | None = flag(
        None, "AdamW's peak learning rate (default: falls with the width)", above=0
    )
    muon_lr: float = flag(0.02, "Muon's peak learning rate", above=0)
    min_lr: float = flag(0.0, "where --lr ends; Muon's rate falls in proportion")
    schedule: str = flag(
        "linear",
        "the learning rate after warm-up; wsd stays level until the last fifth",
        choices=["linear", "cosine", "constant", "wsd"],
    )
    warmup_steps: int | None = flag(
        None, "steps over which the learning rate rises (default: 5% of all)"
    )
    betas: tuple[float, float] | None = flag(
        None,
        "AdamW's decay rates for the gradient's mean and its square "
        "(default: 0.9 0.95; beside Muon 0.8, and 0.99 for small steps)",
        below=1,
    )
    weight_decay: float = flag(0.1, "decoupled weight decay, on matrices only")
    clip: float = flag(1.0, "gradient clipping: the largest norm allowed (0: none)")
    label_smoothing: float = flag(
        0.0, "the share of a target spread over all tokens, in training", below=1
    )

    curriculum: str = flag(
        "noop",
        "which examples each of ten stages draws from",
        group="curriculum",
        choices=["noop", "curriculum", "anticurriculum", "sequential", "hybrid"],
    )
    difficulty: str = flag(
        "rarity", "how a curriculum ranks the examples", choices=["rarity", "entropy", "loss"]
    )
    extra_epochs: float = flag(0.0, "passes over all the data after the last stage")

    eval_every: int | None = flag(
        None,
        "steps between validations (0: only the last; default: about ten a run)",
        group="validation and checkpoints",
    )
    val_tokens: int | None = flag(
        None,
        "the size of the fixed validation sample (default: two steps' worth, at least 16384)",
        least=1,
    )
    best: str = flag("val_loss", "the logged score that picks the best checkpoint")
    save_every: int | None = flag(
        None,
        "steps between checkpoints, besides the last and each new best (default: --eval-every)",
    )
    keep: int = flag(0, "keep only this many newest checkpoints, and the best (0: all)")
    log_every: int = flag(10, "steps between lines of metrics.jsonl", least=1)
    track: str = flag(
        "none", "also send the metrics there", choices=["none", "tensorboard", "wandb"]
    )

    device: str = flag(
        "auto", "cuda, mps or cpu; auto takes the first that exists", group="machine"
    )
    precision: str = flag(
        "auto",
        "auto is bf16 where it is native, fp16 on older CUDA cards, and else fp32",
        choices=["auto", "fp32", "bf16", "fp16"],
    )
    micro_batch: int = flag(
        0, "sequences that a rank computes at once; gradients accumulate (0: as many as fit)"
    )
    compile: bool | None = flag(None, "use torch.compile (default: on CUDA)")
    shard: bool = flag(False, "FSDP: spread weights and optimizer state over the ranks")
    activation_checkpointing: bool = flag(False, "save memory by computing each block twice")

    # Not flags.
    paced_steps: int = 0  # the steps before --extra-epochs
    from_flags: frozenset[str] = frozenset()  # chosen by the user, even if equal to a default
    from_preset: frozenset[tuple[str, Any]] = frozenset()  # (name, value) filled in for the user

    _: KW_ONLY
    branch: str = flag(
        "", "go on from this checkpoint as its run would have, in a new --out", group="branches"
    )
    keep_state: int = flag(0, "keep every Nth checkpoint with its optimizer state, to branch from")
    positions: str = flag(
        "random",
        "how the position embeddings start; sinusoids make copying quicker to learn",
        group="a new model",
        choices=["random", "sinusoids"],
    )
    fineweb_shards: int | None = flag(
        None,
        "how many to take, of 100M tokens each (default: what the job needs)",
        group="--data fineweb",
        least=1,
    )
    resumed_steps: int = 0  # not a flag: the whole length of the run in --out
    second_warmup: range = range(0)  # nor this: a branch's steps that rebuild a lost optimizer

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.out:
            object.__setattr__(self, "out", f"runs/{self.preset}")  # the class is frozen
        object.__setattr__(self, "from_field", "text_field" in self.from_flags)
        if self.weights and len(self.weights) != len(self.data):
            raise UserError(f"--weights needs one number for each of the {len(self.data)} sources")

    def given(self) -> set[str]:
        """The settings that the user chose: by a flag, as an argument, or with `replace`."""
        filled_in = {f.name: f.default for f in fields(self)}
        filled_in |= {pair[0]: pair[1] for pair in self.from_preset}
        return {
            name
            for name, value in flag_values(self).items()
            if value is not None and (name in self.from_flags or value != filled_in[name])
        }

    def inherit(self, **values: Any) -> Settings:
        """With these values, except where the user chose one."""
        given = self.given()
        values = {name: _frozen(value) for name, value in values.items() if name not in given}
        kept = {pair for pair in self.from_preset if pair[0] not in values}
        return replace(self, **values, from_preset=frozenset(kept | values.items()))

    def derive(self, **values: Any) -> Settings:
        """With these values, only where one is still open."""
        return self.inherit(**{n: value for n, value in values.items() if getattr(self, n) is None})


class Plan(Settings):
    """Settings with nothing left open."""

    n_inner: int
    steps: int
    batch_size: int
    lr: float
    warmup_steps: int
    betas: tuple[float, float]
    eval_every: int
    val_tokens: int
    save_every: int
    compile: bool

    def warming_again(self, step: int) -> float:
        steps = self.second_warmup
        return (step + 1 - steps.start) / len(steps) if step in steps else 1.0


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = flag(200, "the most tokens to write", group="sampling")
    temperature: float = flag(0.8, "0 always takes the likeliest token; 1 follows the model")
    top_k: int = flag(0, "choose among this many likeliest tokens (0: all)")
    top_p: float = flag(1.0, "choose among the fewest tokens with this much probability", most=1)
    seed: int = flag(0, "the same seed gives the same text", below=2**63)

    def __post_init__(self) -> None:
        check_flags(self)


class Notes(TypedDict, total=False):
    """How to use a model, kept as JSON in its checkpoints. A recipe adds keys of its own."""

    start_token: bool  # whether a prompt should open with the start token
    chat: bool  # whether it was trained on conversations, in the template of hf/chat.py
    one_vector: bool  # whether every condition in training was a single vector
    encoder: str  # what made the conditions
    recipe: str


def make_settings(presets: Presets = PRESETS, **flags: Any) -> Settings:
    """Settings from flags, named as the fields are. The first preset is the default."""
    fine_tuning = FINE_TUNING if flags.get("init") else {}
    default = "finetune" if fine_tuning and "finetune" in presets else next(iter(presets))
    name = flags.get("preset", default)
    if name not in presets:
        raise UserError(f"--preset {name} is unknown; choose from {', '.join(presets)}")
    if flags.get("steps") and flags.get("epochs"):
        raise UserError("give --steps or --epochs, not both")
    preset = {"preset": name, "out": f"runs/{name}", **presets[name], **fine_tuning}
    preset, flags = ({n: _frozen(v) for n, v in part.items()} for part in (preset, flags))
    return Settings(
        **preset | flags, from_flags=frozenset(flags), from_preset=frozenset(preset.items())
    )


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
