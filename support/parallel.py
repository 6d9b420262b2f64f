"""What several ranks do besides the step: wrap the model, share out Muon, and perhaps shard.

With FSDP2 (--shard), each rank keeps a slice of every parameter, gradient and optimizer state, and
borrows the other slices of a block only while that block runs. The rest of the code sees slices
through `gather` and `shard_like`, which leave an ordinary tensor as it is. Every rank must call
`gather` together.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from batches import Batcher, blank
from model import GPT
from optim import Optimizer, orthogonalise
from speedups.install import use_fast_kernels


def wrap(model: GPT, batcher: Batcher, sharded: bool) -> GPT | DDP:
    """The model, such that a backward pass averages the ranks' gradients."""
    if sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(batcher.device.type, (dist.get_world_size(),))
        for block in model.h:
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)  # the embedding is needed first and last, so it stays here
        return model
    # Dynamo would cut a compiled graph wherever DDP has gradients to send. Ours are single blocks,
    # between which DDP sends anyway.
    import_module("torch._dynamo").config.optimize_ddp = False
    ddp = DDP(model)
    # DDP regroups the gradients after its first pass, which reorders its additions. Get that over
    # with, or the first step after resuming would round differently.
    ddp(*batcher.collate([blank(model.config.condition_width)])).objective().backward()
    return ddp


class SharedOptimizer(Optimizer):
    """Each rank orthogonalises its share of Muon's matrices. AdamW works on slices as they are."""

    def orthogonalised(self, directions: list[Tensor]) -> list[Tensor]:
        stack = torch.stack([gather(direction).to(self.muon_dtype) for direction in directions])
        matrices, world = stack.flatten(0, -3), dist.get_world_size()
        shares = F.pad(matrices, (0, 0, 0, 0, 0, -len(matrices) % world)).unflatten(0, (world, -1))
        own = orthogonalise(shares[dist.get_rank()]).contiguous()
        dist.all_gather(list(shares), own)
        updates = shares.flatten(0, 1)[: len(matrices)].view_as(stack)
        return [shard_like(u.float(), d) for u, d in zip(updates, directions, strict=True)]


def gather(tensor: Any) -> Tensor:
    return tensor.full_tensor() if _is_slice(tensor) else tensor


def shard_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's slice of a tensor that every rank holds whole."""
    if not _is_slice(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def gather_all(tensors: Mapping[str, Tensor], wanted: bool = True) -> dict[str, Tensor]:
    """Whole tensors on the CPU, fetched one at a time so that the device never holds them all.
    A rank that does not want them only gives its slices."""
    whole = ((name, gather(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in whole if wanted}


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
    return use_fast_kernels(whole).to(device)


def _is_slice(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")
