"""Ctrl-C, SIGTERM and a closed terminal's SIGHUP only set a flag, which the loop looks at between
micro-batches. So a run stops within seconds, never in the middle of an update or a save, and at the
same place on every rank."""

import signal
import threading
from contextlib import ExitStack

from devices import Machine


class StopSignal:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._received = 0  # the number of the signal that came to this rank

    def listen(self, held: ExitStack) -> None:
        """Until `held` is closed, which puts the earlier handlers back."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # Windows lacks it, and `nohup` has it ignored
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                earlier = signal.signal(number, self._set_flag)
                held.callback(signal.signal, number, earlier)

    def _set_flag(self, number: int, _: object) -> None:
        if self._received == number == signal.SIGINT and self.machine.world == 1:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait, say for a long validation
        self._received = number

    def number(self) -> int:
        """That of a signal that has come to any rank, or else 0. All ranks must ask together."""
        return int(self.machine.gather(self._received).max())
