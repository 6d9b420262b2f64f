"""Before a run: say what it will do, and which of the user's flags will do nothing."""

import math

import torch

from config import Plan
from data import Data, Joined
from model import GPT
from support.console import count, say, warn
from support.flags import warn_unused
from support.memory import bytes_per_token, parameter_counts
from support.samples import sample_lengths


def announce(
    plan: Plan, data: Data, model: GPT, device: torch.device, dtype: torch.dtype, world: int
) -> None:
    p, train = plan, Joined(data.train)
    length, val_length = (float(sample_lengths(part).mean()) for part in (train, data.val))
    total, active = parameter_counts(model)
    experts = f", {p.experts} experts, {active:,} active" if p.experts else ""
    muon = f"Muon {p.muon_lr:g}, " if p.optimizer == "muon" else ""
    each = math.ceil(p.batch_size / world)
    how = [device.type]
    if world > 1:
        how = [f"{device.type} x {world} ranks, each with {each} of a step's sequences"]
    if p.shard and world > 1:
        how.append("sharded")
    how.append({torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype])
    if p.compile:
        how.append("compiled")
    say(
        f"model    {total:,} parameters{experts}: {p.n_layer} layers, {p.n_head} heads, "
        f"width {p.n_embd}, context {p.context}, vocabulary {len(data.tokenizer):,}\n"
        f"data     {count(len(train) * length)} tokens in {len(train):,} sequences, "
        f"and {count(len(data.val) * val_length)} to validate on\n"
        f"length   {p.steps:,} steps of {p.batch_size} sequences: "
        f"{count(p.steps * p.batch_size * length)} tokens, "
        f"{p.steps * p.batch_size / len(train):,.3g} passes over the data\n"
        f"rates    {muon}AdamW {p.lr:.3g}; {p.warmup_steps} steps of warm-up, then {p.schedule}\n"
        f"machine  {', '.join(how)}, micro-batch {p.micro_batch}\n"
        f"folder   {p.out}"
    )
    # Four passes are about as good as new text; 20 tokens a parameter make a good model.
    offered = 4 * len(train) * length / active
    pretrains = not (p.init or p.branch or data.notes.get("recipe") or data.condition_width)
    if pretrains and offered < 1:
        warn(
            f"this corpus is far too small for this model: four passes give {offered:.2g} tokens "
            "a parameter, and 20 are usual. Give more text, as with --data fineweb, or choose a "
            "smaller model"
        )
    needed = p.micro_batch * length * bytes_per_token(model, device, dtype)
    if device.type == "cpu" and needed > 8e9:  # the system kills a process without a word
        warn(f"--micro-batch {p.micro_batch} needs about {needed / 1e9:.0f} GB; less is as fast")
    if device.type == "cuda" and world > 1 and each * length < 8192:
        warn(
            f"each GPU gets only {count(each * length)} tokens a step, and will mostly wait "
            "for the others; give more --data, a larger --batch-size, or fewer ranks"
        )
    _warn_unused(plan, data, world)


def _warn_unused(plan: Plan, data: Data, world: int) -> None:
    given = plan.given()
    if not data.condition_width:
        warn_unused(given, "without conditions in the data", "slots", "encoder")
    if not any(name.startswith("fineweb") for name in plan.data):
        warn_unused(given, "without --data fineweb", "fineweb_shards")
    if not plan.save_every and plan.keep_state > 1:
        warn_unused(given, "with --save-every 0", "keep_state")
    if not plan.experts:
        warn_unused(given, "without --experts", "experts_per_token")
    if plan.curriculum == "noop" and "curriculum" not in given:  # a sweep's baseline names it
        warn_unused(given, "without a --curriculum", "difficulty")
    if plan.optimizer != "muon":
        warn_unused(given, "without --optimizer muon", "muon_lr")
    if plan.schedule == "constant":
        warn_unused(given, "with --schedule constant", "min_lr")
    if "steps" in given and plan.epochs:
        warn_unused(given, "with --steps", "epochs")
    if ("steps" in given or plan.epochs) and "batch_size" in given:
        warn_unused(given, "when the length and --batch-size are given", "tokens_per_parameter")
    if len(data.train) == 1:
        warn_unused(given, "with one source", "weights")
    if plan.shard and world == 1:
        warn_unused(given, "with one rank; see torchrun", "shard")
