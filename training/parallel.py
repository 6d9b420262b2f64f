"""What several ranks need besides the DDP of train.py: agreeing, splitting Muon, and FSDP.

Gradients travel between ranks on the device (by NCCL on CUDA). Counts and decisions travel on the
CPU (by gloo), so that agreeing on them never has to wait for a GPU.
"""

import atexit
import copy
import functools
import os
import secrets
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from batches import Batch, blank, collate
from devices import Machine
from errors import UserError, leave
from loss import round_up
from model import GPT
from optim import newton_schulz

T = TypeVar("T")


def without_stale_keys(store: dist.Store, rank: int, world: int) -> dist.Store:
    """A part of the store that no earlier attempt has used. torchrun keeps its store when it
    restarts a job, and the new ranks would find the dead ones' addresses in it. Its count of
    restarts cannot name the part, since that may differ from node to node."""
    if rank == 0:  # it makes up a name, and repeats it until all have answered
        name = secrets.token_hex(8)
        while store.add(name, 0) < world - 1:
            for other in range(1, world):
                store.set(f"attempt/{other}", name)
            time.sleep(0.05)
    else:
        store.delete_key(f"attempt/{rank}")  # so that it waits for a name that is new
        name = store.get(f"attempt/{rank}").decode()
        store.add(name, 1)
    return dist.PrefixStore(name, store)


@functools.cache
def training_group() -> Any:
    """A second process group of all ranks. The default one waits long enough for data to be
    prepared, but in training a rank that is stuck should end the job soon."""
    seconds = os.environ.get("FLATGPT_TIMEOUT", "600")
    if not seconds.isdecimal() or not int(seconds):
        raise UserError(f"FLATGPT_TIMEOUT should be a number of seconds, not {seconds}")
    atexit.register(_leave_group)
    return dist.new_group(timeout=timedelta(seconds=int(seconds)))


def _leave_group() -> None:
    """Just after an all-reduce, gloo's threads still need Python to release its tensors. Ending
    Python then aborts the process, and ending the group can deadlock. Nothing tells when they are
    done, so give them far longer than they take."""
    if hasattr(sys, "last_value"):  # Python has printed an error that nobody caught
        leave("", 1)
    time.sleep(1)
    if dist.is_initialized():  # a user's script may have ended the group itself
        dist.destroy_process_group()


class Ranks(Machine):
    """A machine among others. devices.py says what each method is for."""

    def sum(self, values: Any) -> np.ndarray:
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.group)
        return total.numpy()

    def from_main(self, work: Callable[[], T]) -> T:
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except (UserError, OSError) as error:
                outcome = [UserError(str(error))]
        dist.broadcast_object_list(outcome, 0, self.group, torch.device("cpu"))
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def check_same(self, facts: dict[str, Any]) -> None:
        everyone = [facts] * self.world
        dist.all_gather_object(everyone, facts)  # the default group: one may still be tokenizing
        for rank, own in enumerate(everyone):
            # None means unset: only the first node need have the run's folder.
            if names := [n for n in own if own[n] not in (None, everyone[0].get(n))]:
                raise UserError(
                    f"ranks 0 and {rank} differ in {', '.join(names)}; "
                    "every node needs the same command and the same files"
                )


def empty_batch(model: GPT, machine: Machine) -> Batch:
    return collate([blank(model.config.condition_width)], machine.device, 1)


def even_out(batches: list[Batch], model: GPT, machine: Machine) -> list[Batch]:
    """With empty micro-batches added, until all ranks have equally many. Ranks communicate around
    each one, so a rank that finished early would leave the others waiting."""
    missing = int(machine.gather(len(batches)).max()) - len(batches)
    return batches + [empty_batch(model, machine) for _ in range(missing)]


def has_unused_weights(model: GPT, machine: Machine) -> bool:
    """An edit may leave a weight without a gradient, and DDP must be told not to wait for it."""
    warm_up(model, empty_batch(model, machine))
    return any(weight.requires_grad and weight.grad is None for weight in model.parameters())


def warm_up(model: nn.Module, batch: Batch) -> None:
    """A forward and a backward pass, hidden from the compiler. Once that has seen two shapes, it
    compiles slower code that serves any shape."""
    with torch.compiler.set_stance("force_eager"):
        model(*batch).mean.backward()


def orthogonalise_together(matrices: Tensor, machine: Machine) -> Tensor:
    """Muon's Newton-Schulz iteration, in the run's precision. All ranks have the same matrices, so
    each does a part of them, and an all-gather gives everyone the results."""
    dtype = torch.bfloat16 if machine.precision == "bf16" else torch.float32
    if machine.world == 1:
        return newton_schulz(matrices, dtype)
    n, world = len(matrices), machine.world
    # Some matrices are done twice, if that is needed to give every part the same size.
    places = torch.arange(machine.rank, round_up(n, world), world, device=machine.device) % n
    own = newton_schulz(whole(matrices)[places], dtype).to(dtype).contiguous()
    parts = [torch.empty_like(own) for _ in range(world)]
    dist.all_gather(parts, own, machine.group)
    return slice_like(torch.stack(parts, dim=1).flatten(0, 1)[:n].float(), matrices)


# `--shard`: FSDP2 in place of DDP, for a model whose training does not fit on one GPU.
#
# Each rank keeps only a slice of every parameter, gradient and optimizer state. It all-gathers a
# block's weights just before that block runs, and drops them afterwards.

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
