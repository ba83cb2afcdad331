"""Draining before the ASGI server hears of SIGTERM.

A server shuts its lifespan down only once every response has ended, which a stream never does by itself. It also
closes its port at once, while running calls still need their clients' answers. So we go first, and then pass it on.
"""

import asyncio
import signal
import threading
from collections.abc import Callable
from types import FrameType


class Interception:
    """Catches SIGTERM and SIGINT, in the main thread only, and calls `on_signal` on the event loop."""

    def __init__(self, on_signal: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_signal = on_signal
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}
        self.caught: int | None = None
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._catch) for number in (signal.SIGTERM, signal.SIGINT)}

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self.caught is None:
            self.caught = number
            self._loop.call_soon_threadsafe(self._on_signal)
        elif number == signal.SIGINT:  # a second Ctrl+C does not wait
            self.pass_on(number)
            self.pass_on(number)

    def pass_on(self, number: int) -> None:
        if callable(handler := self._previous[number]):
            handler(number, None)
        elif handler == signal.SIG_DFL:
            self.restore()
            signal.raise_signal(number)

    def restore(self) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._catch:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
