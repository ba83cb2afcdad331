"""Where transports show their messages to `--trace`. While it is off, each only finds that `observer` is None."""

from collections.abc import Iterable
from typing import Protocol

CLIENT = "client"
"""The peer of a server's transports."""


class Observer(Protocol):
    def message(self, peer: str, data: bytes, *, is_sent: bool) -> None:
        """Take a JSON-RPC message or batch. It never raises."""

    def note_settings(self, settings: Iterable[tuple[str, str]]) -> None:
        """Learn of headers or variables, so that the secrets among them are masked if a message quotes them."""

    def note_fields(self, names: Iterable[str]) -> None:
        """Learn of a form's fields whose answers are secret, which the protocol has no way to mark."""

    def masked(self, text: str) -> str:
        """Text that is printed beside the messages, without their secrets."""


observer: Observer | None = None
