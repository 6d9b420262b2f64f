"""`--init`: begin with another model's weights, grown where the new job needs more."""

import torch

import checkpoint
from errors import UserError
from model import GPT, GPTConfig
from support.console import say
from support.flags import flag_name
from tokenizer import Tokenizer


@torch.no_grad()
def take_weights(model: GPT, tokenizer: Tokenizer, init: str, named: str = "") -> None:
    """Start from another model's predictions. The code may have been edited since it was saved."""
    config, old_weights = checkpoint.read_model(
        init, lambda folder: checkpoint.read_weights(folder, init), weights=True
    )
    _check_shape(model.config, config, init)
    # A model without tokenizer files is taken to have those that --tokenizer has `named`.
    is_named = named and checkpoint.find_tokenizer(init, preferred=named) != init
    old_tokens = (tokenizer if is_named else checkpoint.tokenizer_of(init)).tokens
    known = min(config.vocab_size, len(old_tokens))
    if tokenizer.tokens[:known] != old_tokens[:known]:
        raise UserError(f"{init} has another tokenizer; leave out --tokenizer")

    weights = model.state_dict()
    for name in weights.keys() & old_weights.keys():
        new, old = weights[name], old_weights[name]
        if name == "wpe.weight":
            new.copy_(old[: len(new)])
        elif new.shape[:1] == (len(tokenizer),) and old.shape[:1] == (config.vocab_size,):
            # A new token gets the mean embedding, and so the mean logit: unlikely. All zeros
            # would get a logit of 0, far above GPT-2's own, which lie near -100.
            new.copy_(old[:known].mean(dim=0))
            new[:known] = old[:known]
        elif new.shape[new.ndim - old.ndim :] == old.shape:
            new.copy_(old)  # a dense MLP is broadcast into every expert
        else:
            raise UserError(f"{init} has {name} in another shape than this model")
    if unfilled := sorted(weights.keys() - old_weights.keys()):
        say(f"{init} has none of these, which start as in a new model: {', '.join(unfilled)}")
    if unused := sorted(old_weights.keys() - weights.keys()):
        say(f"this model has no use for these weights of {init}: {', '.join(unused)}")


def _check_shape(asked: GPTConfig, has: GPTConfig, init: str) -> None:
    """A model may get a shorter context, experts and cross-attention. The rest is as it was."""
    fixed = ["n_layer", "n_head", "n_embd", "n_inner"]
    if asked.context > has.context:
        fixed.append("context")
    if has.experts:
        fixed.append("experts")
    if has.condition_width:
        fixed.append("slots")
    for name in fixed:
        new, old = getattr(asked, name), getattr(has, name)
        if new != old:
            raise UserError(f"{flag_name(name)} is {new}, but {init} has {old}; leave it out")
    if has.condition_width not in (0, asked.condition_width):
        raise UserError(
            f"{init} takes conditions of width {has.condition_width}, "
            f"and the data's is {asked.condition_width}"
        )
