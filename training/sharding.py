"""`--shard`: FSDP2 in place of DDP, for a model whose training does not fit on one GPU.

Each rank keeps only a slice of every parameter, gradient and optimizer state. It all-gathers a
block's weights just before that block runs, and drops them afterwards.
"""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from devices import Machine
from model import GPT

_unsharded: WeakKeyDictionary[GPT, GPT] = WeakKeyDictionary()  # copies on the CPU


def shard(model: GPT, machine: Machine) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    _unsharded[model] = copy.deepcopy(model).cpu()
    mesh = DeviceMesh.from_group(machine.group, machine.device.type)
    # A block is one unit. FSDP's hooks on its layers would cut its compiled graph into pieces.
    for block in model.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)  # the embedding is needed first and last, so it is in this unit


def is_sharded(value: Any) -> bool:
    return hasattr(value, "device_mesh")


def whole(value: Any) -> Any:
    """All of a tensor of which each rank has a slice. Anything else is returned as it is."""
    return value.full_tensor() if is_sharded(value) else value


def slice_like(value: Any, weight: Any) -> Any:
    """The reverse: of a tensor of the weight's shape, the slice that this rank keeps."""
    if not is_sharded(weight) or np.shape(value) != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)


def whole_model(model: GPT) -> GPT:
    """A model that a rank can run without the others."""
    if model not in _unsharded:
        return model
    gathered = copy.deepcopy(_unsharded[model]).to(model.head.device)
    for name, weight in model.state_dict().items():  # one at a time, to spare the device
        gathered.state_dict()[name].copy_(whole(weight))
    return gathered
