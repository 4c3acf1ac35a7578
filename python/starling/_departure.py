"""How a process leaves its run, whatever ends its loop."""

import signal
import threading
import traceback

from starling import _core


class Departure:
    """Until `complete`, SIGTERM raises SystemExit, unless the program has its own handler."""

    def __init__(self, driver: _core.LoopDriver) -> None:
        self._driver = driver
        self._is_stopping = False
        self._has_handler = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        )
        if self._has_handler:
            signal.signal(signal.SIGTERM, self._terminate)

    def announce(self, error: BaseException | None) -> bool:
        """Returns whether the loop ended normally. The node's server or peer then carries on."""
        # Without a `with` block, the SystemExit that SIGTERM has raised is not passed here.
        is_plain_exit = error is None or (isinstance(error, SystemExit) and not error.code)
        if is_plain_exit and not self._is_stopping:
            self._driver.retire()
            return True
        # A DataLoader whose processes got the signal too may raise an error of its own on top.
        is_terminated = self._is_stopping
        self._is_stopping = True
        if is_terminated or error is None or isinstance(error, KeyboardInterrupt):
            self._driver.interrupt(is_terminated)
        else:
            summary = traceback.format_exception_only(error)[0].strip()[:300]
            self._driver.fail(f"its loop raised {summary}".encode(errors="replace"))
        return False

    def complete(self) -> None:
        """Waits until the node has stopped, and gives SIGTERM back."""
        try:
            self._driver.wait_until_stopped()
        finally:
            if self._has_handler and signal.getsignal(signal.SIGTERM) == self._terminate:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _terminate(self, *_: object) -> None:
        if not self._is_stopping:  # Launchers often send it twice.
            self._is_stopping = True
            raise SystemExit(128 + signal.SIGTERM)
