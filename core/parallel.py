"""Several ranks: meeting the others that torchrun started, DDP, and sharding.

Gradients travel between ranks on the device (NCCL on CUDA). Counts and decisions travel on the CPU
(gloo), so that agreeing on them never waits for a GPU.

With FSDP2 (--shard), each rank keeps a slice of every parameter, gradient and optimizer state, and
borrows the other slices of a block only while that block runs.
"""

import atexit
import functools
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel as DDP

from batches import Batch, blank, collate
from devices import Machine
from errors import UserError, leave
from model import GPT, MLP, CrossAttention, SelfAttention
from moe import MixtureOfExperts

T = TypeVar("T")
DATA_WAIT = timedelta(hours=24)  # another node may still be preparing its data


@functools.cache
def _meet(backend: str) -> Any:
    """Once in a process. Returns a second group of all ranks, which has less patience than the
    first: in training, an exchange that is stuck should end the job."""
    seconds = os.environ.get("FLATGPT_TIMEOUT", "600")
    if not seconds.isdecimal() or not int(seconds):
        raise UserError(f"FLATGPT_TIMEOUT should be a number of seconds, not {seconds}")
    if not dist.is_initialized():
        dist.init_process_group(backend, timeout=DATA_WAIT)
        atexit.register(_part)
    return dist.new_group(timeout=timedelta(seconds=int(seconds)), backend=backend)


def _part() -> None:
    """Just after an exchange, gloo's threads still need Python to release its tensors. Ending
    Python then aborts the process, and ending the group can deadlock. Nothing tells when they are
    done, so give them far longer than they take."""
    if hasattr(sys, "last_value"):  # Python has printed an error that nobody caught
        leave("", 1)
    time.sleep(1)
    dist.destroy_process_group()


class Ranks(Machine):
    """A machine among others. devices.py says what each method is for."""

    @property
    def group(self) -> Any:
        return _meet("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")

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
        dist.all_gather_object(everyone, facts)  # in the patient group: this follows the data
        for rank, own in enumerate(everyone):
            # None is still open: only the first node need have the run's folder.
            if names := [n for n in own if own[n] not in (None, everyone[0].get(n))]:
                raise UserError(
                    f"ranks 0 and {rank} differ in {', '.join(names)}; "
                    "every node needs the same command and the same files"
                )

    def wrap(self, model: GPT, shard: bool) -> nn.Module:
        if shard:
            from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

            mesh = DeviceMesh.from_group(self.group, self.device.type)
            # Autocast would round the matrices anyway, so they travel in 16 bits. Norms and routers
            # compute in 32, and each is in a unit without this policy.
            halved = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
            for block in model.h:
                for layer in block.children() if self.precision == "bf16" else []:
                    if isinstance(layer, MixtureOfExperts):
                        fully_shard(layer.router, mesh=mesh)
                    if isinstance(layer, SelfAttention | CrossAttention | MLP | MixtureOfExperts):
                        fully_shard(layer, mesh=mesh, mp_policy=halved)
                fully_shard(block, mesh=mesh)
            fully_shard(model, mesh=mesh)  # the embedding is needed first and last, so it is here
            return model
        # Dynamo would cut a compiled graph wherever DDP has gradients to send. Ours are single
        # blocks, between which DDP sends anyway.
        torch._dynamo.config.optimize_ddp = False
        model(*self._empty_batch(model)).mean.backward()
        unused = any(w.requires_grad and w.grad is None for w in model.parameters())  # by an edit
        ddp = DDP(model, process_group=self.group, find_unused_parameters=unused)
        # DDP regroups the gradients after its first pass, which reorders its additions. Get that
        # over with, or the first step after resuming would round differently.
        ddp(*self._empty_batch(model)).mean.backward()
        return ddp

    def even_out(self, batches: list[Batch], model: GPT) -> list[Batch]:
        """Sharded ranks exchange weights in every pass, so none may stop early."""
        missing = int(self.gather(len(batches)).max()) - len(batches)
        return batches + [self._empty_batch(model) for _ in range(missing)]

    def _empty_batch(self, model: GPT) -> Batch:
        return collate([blank(model.config.condition_width)], self.device, 1)

    def share_out(self, work: Callable[..., list[Tensor]], matrices: list[Tensor]) -> list[Tensor]:
        wholes = list(map(self.whole, matrices))
        wholes += wholes[:1] * (-len(wholes) % self.world)  # so that the shares are equal
        own = torch.stack(work(wholes[self.rank :: self.world]))
        shares = [torch.empty_like(own) for _ in range(self.world)]
        dist.all_gather(shares, own, self.group)
        results = torch.stack(shares, dim=1).flatten(0, 1).float()
        return list(map(self.slice_like, results, matrices))

    def whole(self, value: Any) -> Any:
        return value.full_tensor() if _is_slice(value) else value

    def slice_like(self, value: Any, weight: Any) -> Any:
        if not _is_slice(weight) or np.shape(value) != weight.shape:
            return value
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)

    def whole_model(self, model: GPT) -> GPT:
        if not _is_slice(model.head):
            return model
        copy = GPT(model.config)
        for name, weight in model.state_dict().items():  # one at a time, to spare the device
            copy.state_dict()[name].copy_(self.whole(weight))
        return copy.to(self.device)


def _is_slice(value: Any) -> bool:
    return hasattr(value, "device_mesh")


def join(machine: Machine) -> Machine:
    ranks = Ranks(
        machine.device, machine.precision, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    )
    assert ranks.group  # they meet now, so that one that fails from here on is missed at once
    return ranks
