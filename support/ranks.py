"""Meet the other ranks that torchrun started, and part from them without a hang or an abort."""

import atexit
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from errors import UserError, leave, summary

DATA_WAIT = timedelta(hours=24)  # another node may still be preparing its data
_meetings = itertools.count()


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
            raise UserError("another rank has ended; its own message says why") from error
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
    # torchrun's store outlives its ranks, and with it the keys of every earlier meeting.
    meeting = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_meetings)}"
    store = dist.PrefixStore(meeting, store)
    store.set(f"here {rank}", "")
    store.wait([f"here {other}" for other in range(world)], DATA_WAIT)
    store.set_timeout(patience)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)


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
