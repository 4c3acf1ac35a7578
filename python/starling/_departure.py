"""How a process leaves its run, whatever ends its loop."""

import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any

from starling import _core
from starling._errors import SetupError

TERMINATED = 128 + signal.SIGTERM


class Departure:
    """Until `complete`, SIGTERM raises SystemExit, unless the program has its own handler.

    Between `hold` and `release` a step is half applied, so SIGTERM and a first Ctrl-C wait.
    """

    def __init__(self, driver: _core.LoopDriver) -> None:
        self.is_holding = False
        self._driver = driver
        self._is_stopping = False
        self._held: BaseException | None = None
        self._handlers: dict[int, tuple[Any, Callable[..., None]]] = {}
        for number, usual, own in (
            (signal.SIGTERM, signal.SIG_DFL, self._terminate),
            (signal.SIGINT, signal.default_int_handler, self._interrupt),
        ):
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(number) == usual:
                self._handlers[number] = (signal.signal(number, own), own)

    def hold(self) -> None:
        self.is_holding = True

    def release(self) -> None:
        self.is_holding = False
        if self._held is not None:
            held, self._held = self._held, None
            raise held

    def is_plain_end(self, error: BaseException | None) -> bool:
        # Without a `with` block, the SystemExit that SIGTERM has raised is not passed here.
        is_plain_exit = error is None or (isinstance(error, SystemExit) and not error.code)
        return is_plain_exit and not self._is_stopping

    def announce(self, error: BaseException | None) -> bool:
        """Returns whether the loop ended normally. The node's server or peer then carries on."""
        self.is_holding = False
        if self.is_plain_end(error):
            self._driver.retire()
            return True
        # A DataLoader whose processes got the signal too may raise an error of its own on top.
        is_terminated = self._is_stopping or getattr(error, "code", None) == TERMINATED
        self._is_stopping = True
        if is_terminated or error is None or isinstance(error, KeyboardInterrupt):
            self._driver.interrupt(is_terminated)
        else:
            summary = traceback.format_exception_only(error)[0].strip()[:300]
            # All workers run the script that has the mistake, so none should wait for a restart.
            may_be_back = not isinstance(error, SetupError)
            self._driver.fail(f"its loop raised {summary}".encode(errors="replace"), may_be_back)
        return False

    def complete(self) -> None:
        """Waits until the node has stopped, and gives the signals back."""
        try:
            self._driver.wait_until_stopped()
        finally:
            for number, (usual, own) in self._handlers.items():
                if signal.getsignal(number) == own:
                    signal.signal(number, usual)

    def _terminate(self, *_: object) -> None:
        if not self._is_stopping:  # Launchers often send it twice.
            self._is_stopping = True
            self._raise(SystemExit(TERMINATED))

    def _interrupt(self, *_: object) -> None:
        self._raise(KeyboardInterrupt())

    def _raise(self, reason: BaseException) -> None:
        if not self.is_holding or self._held is not None:
            raise reason
        self._held = reason
