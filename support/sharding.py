"""Spread one model over the ranks with FSDP2, for models that outgrow a GPU.

Each rank keeps a slice of every parameter, gradient and optimizer state, and borrows the other
slices of a block only while that block runs. The rest of the code sees slices through `gather` and
`shard_like`, which leave an ordinary tensor as it is. Every rank must call `gather` together.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from model import GPT
from optim import Optimizer
from support.matmul import use_fast_product


def shard(model: GPT, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)  # the embedding is needed first and last, so it stays out here


class ShardedOptimizer(Optimizer):
    """AdamW works on slices as they are. Muon needs whole matrices."""

    def __init__(self, model: GPT, **options: Any) -> None:
        super().__init__(model, **options)
        self.key_masks = {bias: shard_like(mask, bias) for bias, mask in self.key_masks.items()}

    def orthogonalised(self, directions: list[Tensor]) -> list[Tensor]:
        updates = super().orthogonalised([gather(direction) for direction in directions])
        return [shard_like(u.float(), d) for u, d in zip(updates, directions, strict=True)]


def gather(tensor: Any) -> Tensor:
    return tensor.full_tensor() if _is_slice(tensor) else tensor


def shard_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's slice of a tensor that every rank holds whole."""
    if not _is_slice(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def gather_all(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors on the CPU, fetched one at a time so that the device never holds them all."""
    return {name: gather(tensor.detach()).cpu() for name, tensor in tensors.items()}


@torch.no_grad()
def fill(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(shard_like(values[name], tensor))


def unsharded(model: GPT, device: torch.device) -> GPT:
    """A model that a rank can run without the others: itself, or a whole copy of a sharded one."""
    if not _is_slice(model.wte.weight):
        return model
    whole = GPT(model.config)
    whole.load_state_dict(gather_all(model.state_dict()))
    return use_fast_product(whole).to(device)


def _is_slice(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")
