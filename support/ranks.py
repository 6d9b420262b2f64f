"""Meet the other ranks that torchrun started, and part from them without a hang or an abort."""

import atexit
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from errors import UserError, leave, summary, tell_other_ranks
from support.console import StatusLine

DATA_WAIT = timedelta(hours=24)  # another node may still be preparing its data


@contextmanager
def process_group(device: torch.device) -> Iterator[tuple[int, int]]:
    """This process's rank, and the number of ranks. A group that exists already is left alone."""
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world == 1 or dist.is_initialized():
        yield rank, world
        return
    try:
        _meet(device)
        atexit.register(_leave_after_traceback)
        yield rank, world
    except SystemExit:  # Ctrl-C, on which all ranks have agreed
        _part()
        raise
    except RuntimeError as error:  # no parting after an error: on NCCL it waits for the others
        if "connectFullMesh" in str(error):
            raise UserError(
                "the ranks cannot reach each other; on every node, set GLOO_SOCKET_IFNAME to the "
                f"network interface that joins them, such as eth0 ({summary(error)})"
            ) from error
        if re.search("by (remote )?peer|Broken pipe", str(error)):
            raise UserError(
                "another rank has ended: it failed, and said why, or it was killed"
            ) from error
        if re.search("Timed out waiting|wait timeout", str(error)):
            raise UserError(
                f"another rank has not answered for {_patience().total_seconds():.0f} s; "
                "if it is only slow, set FLATGPT_TIMEOUT to more seconds"
            ) from error
        raise
    _part()


def _patience() -> timedelta:
    seconds = os.environ.get("FLATGPT_TIMEOUT", "600")
    if not seconds.isdecimal() or not int(seconds):
        raise UserError(f"FLATGPT_TIMEOUT should be a number of seconds, not {seconds}")
    return timedelta(seconds=int(seconds))


def _meet(device: torch.device) -> None:
    """Wait long for every rank to arrive. After that, an exchange that is stuck ends the job."""
    patience = _patience()
    store, rank, world = next(dist.rendezvous("env://", timeout=DATA_WAIT))
    # torchrun's store outlives its ranks, and with it the keys of every earlier meeting. So each
    # rank takes a new name, and the first tells the others its own, under which they then meet.
    name, meeting, end = secrets.token_hex(8), "", time.monotonic() + DATA_WAIT.total_seconds()
    store.set(f"name {rank}", name)
    with StatusLine(silent=rank > 0) as status:
        while missing := [r for r in range(world) if not store.check([f"{meeting} has {r}"])]:
            if store.check(["failure"]):
                raise UserError(store.get("failure").decode())
            if time.monotonic() > end:
                raise UserError(f"the ranks {missing} have not come in a day")
            for other in missing if rank == 0 else []:
                if store.check([f"name {other}"]):
                    store.set(f"meeting of {store.get(f'name {other}').decode()}", name)
            if not meeting and store.check([f"meeting of {name}"]):
                meeting = store.get(f"meeting of {name}").decode()
                store.set(f"{meeting} has {rank}", "")
            status.show(f"waiting for the ranks {missing}")
            time.sleep(0.1)
    store.set_timeout(patience)
    store = dist.PrefixStore(meeting, store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)


def _tell_those_waiting(error: BaseException) -> None:
    """torchrun ends the ranks of one node together, but another node's would wait on."""
    restarts = [os.environ.get(f"TORCHELASTIC_{n}") for n in ("RESTART_COUNT", "MAX_RESTARTS")]
    if not dist.is_initialized() and restarts[0] == restarts[1]:  # else it gets another try
        with suppress(RuntimeError, ValueError):
            store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=3)))
            store.compare_set("failure", "", f"rank {rank} has failed: {error}")


tell_other_ranks.append(_tell_those_waiting)


def _part() -> None:
    """Just after an exchange, gloo's threads still need Python to release its tensors. Ending
    Python then aborts the process, and ending the group can deadlock. Nothing tells when they are
    done, so give them far longer than they take."""
    dist.all_reduce(torch.zeros(1))  # a barrier, on the CPU
    time.sleep(1)
    dist.destroy_process_group()


def _leave_after_traceback() -> None:
    if hasattr(sys, "last_value"):  # Python has printed an error that nobody caught
        leave(1)
