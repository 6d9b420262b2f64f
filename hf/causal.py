"""Any causal language model of `transformers`, with just what scoring asks of our own: its sizes,
and logits a chunk at a time."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from errors import UserError, need
from hf.hub import load_pretrained
from model import GPTConfig
from support.files import read_json

ADAPTER = "adapter_config.json"  # in the folder of a LoRA adapter, which holds no whole model
# In fp32, attention may store all its scores: 60 GB for one window of 32,768 tokens.
USUAL_WINDOW = 2048


class TheirModel(nn.Module):
    """Their `forward` makes all logits at once. So its output layer is given other input: one
    position, while the vectors are collected; later a chunk of those. Whatever the model does to
    its logits afterwards, such as a soft cap, is still done."""

    compiled = activation_checkpointing = False
    chunked_loss = True

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.theirs, self.output_layer = theirs, theirs.get_output_embeddings()
        sizes = theirs.config.get_text_config()
        contexts = "max_position_embeddings", "n_positions", "block_size", "max_seq_len"
        context = next(filter(None, (getattr(sizes, name, 0) for name in contexts)), USUAL_WINDOW)
        for name, layer in theirs.named_modules():
            padding = getattr(layer, "padding_idx", None)
            if name.endswith("position_embeddings") and padding is not None:
                context -= padding + 1  # RoBERTa numbers its positions from there
        width = getattr(sizes, "hidden_size", 768)
        self.config = GPTConfig(
            vocab_size=sizes.vocab_size, context=context,
            n_layer=getattr(sizes, "num_hidden_layers", 12), n_embd=width, n_inner=4 * width,
        )  # fmt: skip
        sizes.use_cache = False

    def _run(self, ids: Tensor, hook: Any) -> Tensor:
        with (self.output_layer or nn.Identity()).register_forward_pre_hook(hook):
            output = self.theirs(ids)
        return output if isinstance(output, Tensor) else output[0]

    def transform(self, ids: Tensor, condition: None) -> Tensor:
        vectors = []

        def collect(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            vectors.append(inputs[0])
            return inputs[0][:, -1:]

        logits = self._run(ids, collect)
        self.has_vectors = bool(vectors)  # remote code may do without such a layer
        x = vectors[0] if vectors else logits
        if x.shape[:2] != ids.shape:
            raise UserError("its forward does not give logits for every position")
        return x

    def exact_logits(self, x: Tensor) -> Tensor:
        if not self.has_vectors:
            return x.float()
        with torch.autocast(x.device.type, enabled=False):
            any_id = torch.zeros(1, 1, dtype=torch.long, device=x.device)
            return self._run(any_id, lambda layer, inputs: x[None].float())[0]


def base_of(adapter: Path) -> str:
    """The model that a LoRA adapter changes."""
    need("peft", "lora")  # with it, `transformers` loads the folder as it does any other
    return read_json(adapter / ADAPTER)["base_model_name_or_path"]


def load(name: str, cache: Path | None, trust: bool) -> TheirModel:
    options = dict(cache_dir=cache, dtype=torch.float32, output_loading_info=True)
    theirs, report = load_pretrained("AutoModelForCausalLM", name, "score", trust, **options)
    model = TheirModel(theirs.eval())
    with torch.no_grad():  # two texts that differ only in their second token
        one, other = (model.transform(torch.tensor([[5, id]]), None)[0, 0] for id in (6, 7))
    if (one - other).norm() > 1e-4 * one.norm():
        raise UserError("it is a masked model, as BERT is: it sees the tokens that it must predict")
    if report["missing_keys"]:  # they would be random
        raise UserError(f"it lacks the weight {min(report['missing_keys'])}")
    if cache:  # it is about to be deleted, which Windows refuses while a file in it is mapped
        for tensor in [*theirs.parameters(), *theirs.buffers()]:
            tensor.data = tensor.data.clone()
    return model
