"""Every setting of a run, once: the flags and `--help` are made from these fields.

A value comes from the first of: a flag, the model given to `--init`, the preset, a rule in plan.py,
the default written here.
"""

from __future__ import annotations

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from errors import UserError
from flags import check_flags, flag

Presets = Mapping[str, Mapping[str, Any]]

# Also laid over any other preset by --init.
FINE_TUNING = {"optimizer": "adamw", "lr": 1e-4, "muon_lr": 5e-4}
PRESETS: Presets = {
    "tiny": dict(
        n_layer=4, n_head=4, n_embd=128, context=128, tokenizer="bpe:2048", tokens_per_parameter=1.7
    ),
    "shakespeare": dict(
        n_layer=2, n_head=4, n_embd=128, n_inner=256, context=64, tokenizer="bytes",
        batch_size=24, steps=360, eval_every=0, val_tokens=2**17,
    ),
    "code": dict(
        n_layer=4, n_head=4, n_embd=256, context=256, tokenizer="bpe:8192", label_smoothing=0.1
    ),
    "gpt2_94m": dict(n_layer=12, n_head=10, n_embd=640, n_inner=2688),
    "gpt2_124m": dict(n_layer=12, n_head=12, n_embd=768),
    "gpt2_250m": dict(n_layer=16, n_head=16, n_embd=1024),
    "finetune": FINE_TUNING,
}  # fmt: skip


@dataclass(frozen=True)
class Reading:
    """How sources are read, the same for training, preparing and evaluating."""

    encoding: str = flag("utf-8", "the encoding of text and JSONL files", group="reading sources")
    include: tuple[str, ...] = flag((), "in folders, read only files like these, as in '*.py'")
    text_field: str = flag("text", "the field or column that holds a row's text")
    max_tokens: int = flag(0, "use at most this many tokens of each source (0: all)")
    skip_documents: int = flag(0, "pass over each source's first documents")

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
    preset: str = flag("tiny", "the settings to start from", group="run", derived=True)
    out: str = flag(
        "", "the run's folder; the same command again resumes it (default: runs/PRESET)"
    )
    init: str = flag("", "start from these weights: a checkpoint, a run or a Hub id")
    seed: int = flag(0, "fixes the initial weights, the order of the data and dropout")

    data: tuple[str, ...] = flag(
        ("stdlib",), "files, folders, prepared folders, hf:OWNER/NAME or stdlib", group="data"
    )
    weights: tuple[float, ...] = flag(
        (), "each source's share of the draws (else by size)", above=0
    )
    val: tuple[str, ...] = flag((), "validation sources (default: documents held out of --data)")
    tokenizer: str = flag(
        "gpt2", "gpt2, bytes, bpe:N to learn one, a folder or a Hub id", derived=True
    )
    add_tokens: tuple[str, ...] = flag((), "texts that each become one token")
    encoder: str = flag("", "the name of what makes the conditions, recorded in checkpoints")

    n_layer: int = flag(12, "blocks", group="model", least=1, derived=True)
    n_head: int = flag(12, "attention heads in a block", least=1, derived=True)
    n_embd: int = flag(768, "the model's width", least=1, derived=True)
    n_inner: int = flag(
        1, "the width of the MLP or of one expert (default: 4 x --n-embd)", least=1, derived=True
    )
    context: int = flag(1024, "tokens that the model sees at once", least=1, derived=True)
    dropout: float = flag(0.0, "the share of activations zeroed in training", below=1)
    experts: int = flag(0, "MLPs in a block, of which a router picks some (0: one, no router)")
    experts_per_token: int = flag(2, "how many the router picks", least=1)
    slots: int = flag(1, "learned vectors that each vector of a condition becomes", least=1)

    steps: int = flag(
        1, "updates (default: from the model and the corpus)", group="length", least=1, derived=True
    )
    epochs: float = flag(0.0, "passes over the data, in place of --steps", derived=True)
    tokens_per_parameter: float = flag(20.0, "sets the default length, up to 4 passes", above=0)
    batch_size: int = flag(
        1,
        "sequences in a step, over all ranks (default: grows with the job)",
        least=1,
        derived=True,
    )

    optimizer: str = flag(
        "muon",
        "muon leaves all but the blocks' matrices to AdamW",
        group="optimizer",
        choices=["muon", "adamw"],
    )
    lr: float = flag(
        1e-3, "AdamW's peak rate (default: falls with the width)", above=0, derived=True
    )
    muon_lr: float = flag(0.02, "Muon's peak rate", above=0)
    min_lr: float = flag(0.0, "where --lr ends; Muon's rate falls in proportion")
    schedule: str = flag(
        "linear",
        "the rate after warm-up; wsd stays level until the last fifth",
        choices=["linear", "cosine", "constant", "wsd"],
    )
    warmup_steps: int = flag(
        0, "steps over which the rate rises (default: 5% of all)", derived=True
    )
    betas: tuple[float, float] = flag((0.9, 0.95), "AdamW's two memories", below=1)
    weight_decay: float = flag(0.1, "on matrices only")
    clip: float = flag(1.0, "the largest norm of the gradient (0: any)")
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
        "rarity", "what makes an example hard", choices=["rarity", "entropy", "loss"]
    )
    extra_epochs: float = flag(0.0, "passes over all the data after the last stage")

    eval_every: int = flag(
        0,
        "steps between validations (0: only the last; default: about ten a run)",
        group="validation and checkpoints",
        derived=True,
    )
    val_tokens: int = flag(
        1,
        "the size of the fixed validation sample (default: two steps' worth, at least 16384)",
        least=1,
        derived=True,
    )
    best: str = flag("val_loss", "the logged score that picks the best checkpoint")
    save_every: int = flag(
        0,
        "steps between checkpoints, besides the last and each new best (default: --eval-every)",
        derived=True,
    )
    keep: int = flag(0, "keep only this many newest checkpoints, and the best (0: all)")
    log_every: int = flag(10, "steps between rows of metrics.jsonl", least=1)
    track: str = flag("none", "also log there", choices=["none", "tensorboard", "wandb"])

    device: str = flag(
        "auto", "cuda, mps or cpu; auto takes the first that exists", group="machine"
    )
    precision: str = flag(
        "auto",
        "auto is bf16 on CUDA (fp16 on older cards), and fp32 elsewhere",
        choices=["auto", "fp32", "bf16", "fp16"],
    )
    micro_batch: int = flag(0, "sequences that a rank computes at once (0: as many as fit)")
    compile: bool = flag(False, "use torch.compile (default: on CUDA)", derived=True)
    shard: bool = flag(False, "spread weights and optimizer state over the ranks")
    activation_checkpointing: bool = flag(False, "save memory by computing each block twice")

    # Not flags.
    paced_steps: int = 0  # the steps before --extra-epochs
    from_flags: frozenset[str] = frozenset()
    from_preset: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights and len(self.weights) != len(self.data):
            raise UserError(f"--weights needs one number for each of the {len(self.data)} sources")

    def inherit(self, **values: Any) -> Settings:
        """These values, except where a flag says otherwise."""
        values = {name: value for name, value in values.items() if name not in self.from_flags}
        return replace(self, **values, from_preset=self.from_preset | values.keys())

    def derive(self, **values: Any) -> Settings:
        """These values, except where a flag or the preset says otherwise."""
        chosen = self.from_flags | self.from_preset
        return replace(self, **{name: v for name, v in values.items() if name not in chosen})


def make_settings(presets: Presets = PRESETS, **flags: Any) -> Settings:
    """Settings from flags, named as the fields are. The first preset is the default."""
    fine_tuning = FINE_TUNING if flags.get("init") else {}
    default = "finetune" if fine_tuning and "finetune" in presets else next(iter(presets))
    name = flags.get("preset", default)
    if name not in presets:
        raise UserError(f"--preset {name} is unknown; choose from {', '.join(presets)}")
    if "steps" in flags and flags.get("epochs"):
        raise UserError("give --steps or --epochs, not both")
    preset = {"preset": name, "out": f"runs/{name}", **presets[name], **fine_tuning}
    values: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in (preset | flags).items()}
    return Settings(**values, from_flags=frozenset(flags), from_preset=frozenset(preset))
