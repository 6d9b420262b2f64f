"""`--init`: begin with another model's weights, grown where the new job needs more."""

import torch

from errors import UserError
from model import GPT
from tokenizer import Tokenizer


@torch.no_grad()
def take_weights(model: GPT, tokenizer: Tokenizer, origin: GPT, old_tokenizer: Tokenizer) -> None:
    """Start from another model's predictions. What it lacks keeps its no-op initial values."""
    known = len(old_tokenizer)
    if tokenizer.tokens[:known] != old_tokenizer.tokens:
        raise UserError("the model of --init has another tokenizer; leave out --tokenizer")
    old_width, width = origin.config.condition_width, model.config.condition_width
    if old_width not in (0, width):
        raise UserError(
            f"the model of --init takes conditions of width {old_width}, and the data's is {width}"
        )
    weights = model.state_dict()
    for name, old in origin.state_dict().items():
        if name not in weights:
            raise UserError(f"the model of --init has {name}, and these flags' model does not")
        if name == "wte.weight":
            # A new token gets the mean embedding, and so the mean logit: unlikely. All zeros
            # would get a logit of 0, far above GPT-2's own, which lie near -100.
            weights[name].copy_(old[:known].mean(dim=0))
            weights[name][:known] = old[:known]
        elif name == "wpe.weight":
            weights[name].copy_(old[: model.config.context])
        elif weights[name].shape[weights[name].ndim - old.ndim :] != old.shape:
            raise UserError(f"the model of --init has {name} in another shape than these flags'")
        else:
            weights[name].copy_(old)  # a dense MLP is broadcast into every expert
