"""flatgpt's model for `transformers`. A checkpoint that is not GPT-2 has a copy of this file:

    AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True)

It calls the model's plain `forward` and keeps no KV cache, so it is right for any edit.

Shapes: B sequences, T tokens in each, V tokens in the vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from model import GPT, Condition, GPTConfig


class FlatGPTConfig(PreTrainedConfig):
    model_type = "flatgpt"
    attribute_map = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_hidden_layers": "n_layer",
    }


class FlatGPTForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = FlatGPTConfig
    accepts_loss_kwargs = False  # so that a Trainer itself divides by its accumulation steps
    _keep_in_fp32_modules_strict = ["transformer"]  # as in training; autocast gives 16 bits

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        fields: Any = {n: tuple(v) if isinstance(v, list) else v for n, v in config.network.items()}
        # `transformers` builds a model without memory, and empties its buffers. But a checkpoint
        # lacks the tables that a layer computes for itself, such as rotary angles. So keep those.
        asked = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        with torch.device("cpu"):
            self.transformer = GPT(GPTConfig(**fields))
        torch.set_default_dtype(asked)
        self._tables = {layer: dict(layer.named_buffers(recurse=False)) for layer in self.modules()}
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.transformer.wte

    def _init_weights(self, layer: nn.Module) -> None:
        for name in layer._non_persistent_buffers_set:
            layer.get_buffer(name).copy_(self._tables[layer][name])

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        **unused: Any,
    ) -> Any:
        condition = None
        if (vectors := encoder_hidden_states) is not None:
            mask = (
                vectors.new_ones(vectors.shape[:2])
                if encoder_attention_mask is None
                else encoder_attention_mask
            )
            condition = Condition(vectors, mask.bool())
        is_real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        # Move any padding to the right, where the causal mask hides it. Then move it back.
        order = (~is_real).byte().argsort(stable=True)  # (B, T)
        logits = self.transformer(input_ids.gather(1, order), condition=condition)
        logits = logits.take_along_dim(order.argsort()[:, :, None], dim=1)  # (B, T, V)
        if labels is None:
            return CausalLMOutput(logits=logits)
        targets = labels[:, 1:].where(is_real[:, :-1] & is_real[:, 1:], -100)
        loss: Any = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten())
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """All the tokens so far; past the end of the context, the last of them."""
        window = slice(-self.config.n_positions, None)
        mask = None if attention_mask is None else attention_mask[:, window]
        return kwargs | {"input_ids": input_ids[:, window], "attention_mask": mask}
