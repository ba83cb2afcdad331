"""One stream's events in this process's memory."""

from collections import deque

from duplex_mcp.backends.base import Batch, Event, Kind, Wake
from duplex_mcp.backends.buffer import BATCH_BYTES, BATCH_EVENTS, Unsent, overflow, shed
from duplex_mcp.limits import Limits
from duplex_mcp.telemetry import count_dropped


class EventLog:
    """Events wait in `_unsent`. Once taken they stay in `_sent`, for replay, until their room is needed."""

    __slots__ = (
        "_forgotten",
        "_limits",
        "_missed",
        "_newest",
        "_on_drop",
        "_on_read",
        "_reader",
        "_resumable",
        "_sent",
        "_unsent",
        "finished",
        "position",
        "size",
    )

    def __init__(
        self, limits: Limits, *, resumable: bool, on_drop: Wake | None = None, on_read: Wake | None = None
    ) -> None:
        self._on_drop = on_drop
        self._on_read = on_read
        self._limits = limits
        self._resumable = resumable
        self._sent: deque[tuple[int, Event]] | None = None  # an empty deque would be a tenth of an idle session
        self._unsent: list[tuple[int, Event]] = []
        self._newest = 0
        self._forgotten = 0  # the newest event that was sent and is no longer kept
        self._missed = 0
        self._reader: LogReader | None = None
        self.position = 0
        self.size = 0
        self.finished = False

    @property
    def has_reader(self) -> bool:
        return self._reader is not None

    def append(self, event: Event) -> None:
        self._newest += 1
        self._unsent.append((self._newest, event))
        self.size += len(event.data)
        count = len(self._unsent) + len(self._sent or ())
        if count > self._limits.buffer_messages or self.size > self._limits.buffer_bytes:
            self._make_room(event)
        if self._reader:
            self._reader.wake()

    def finish(self) -> None:
        self.finished = True
        if self._reader:
            self._reader.wake()

    def attach(self, after: int | None, wake: Wake) -> "LogReader | None":
        if after is not None:
            if not 0 <= after <= self._newest:
                return None
            self._rewind(after)
        displaced, self._reader = self._reader, LogReader(self, wake)
        if displaced:
            displaced.wake()
        return self._reader

    def detach(self, reader: "LogReader") -> None:
        if self._reader is reader:
            self._reader = None

    def take(self, reader: "LogReader") -> Batch:
        if reader is not self._reader:
            return Batch([], ended=True)
        reader.before_take = (self.position, self._missed)
        missed, self._missed = self._missed + max(0, self._forgotten - self.position), 0
        self.position = max(self.position, self._forgotten)
        count = size = 0
        while count < min(len(self._unsent), BATCH_EVENTS) and size < BATCH_BYTES:
            size += len(self._unsent[count][1].data)
            count += 1
        taken, self._unsent = self._unsent[:count], self._unsent[count:]
        if taken:
            reader.position = self.position = taken[-1][0]
            if not self._resumable:
                self.size -= size
                self._forgotten = self.position
            elif self._sent is None:
                self._sent = deque(taken)
            else:
                self._sent.extend(taken)
        ended = self.finished and not self._unsent
        if self._unsent:
            reader.wake()
        elif ended and self._on_read:
            self._on_read()
        return Batch([(number, event.data) for number, event in taken], missed, ended)

    def put_back(self, reader: "LogReader") -> None:
        if reader is self._reader and self._resumable:
            position, missed = reader.before_take
            self._rewind(position)
            self._missed += missed

    def _rewind(self, after: int) -> None:
        events = [*(self._sent or ()), *self._unsent]
        self._sent = deque(entry for entry in events if entry[0] <= after)
        self._unsent = events[len(self._sent) :]
        self.position = after

    def _make_room(self, newest: Event) -> None:
        limits = self._limits
        while self._sent and overflow(len(self._sent) + len(self._unsent), self.size, limits):
            self._forgotten, forgotten = self._sent.popleft()
            self.size -= len(forgotten.data)
        if self._sent or not overflow(len(self._unsent), self.size, limits):
            return
        merged, dropped = shed([Unsent(kind, len(data), data) for _, (kind, data) in self._unsent], limits)
        removed = merged | dropped
        self._unsent = [entry for index, entry in enumerate(self._unsent) if index not in removed]
        self.size = sum(len(event.data) for _, event in self._unsent)
        self._missed += len(dropped)
        count_dropped(len(dropped))
        if dropped and self._on_drop:
            self._on_drop()
        if newest.kind is Kind.REQUEST and (refusal := overflow(len(self._unsent), self.size, limits)):
            self._unsent.pop()
            self.size -= len(newest.data)
            raise refusal


class LogReader:
    __slots__ = ("_log", "before_take", "position", "wake")

    def __init__(self, log: EventLog, wake: Wake) -> None:
        self._log = log
        self.wake = wake
        self.position = log.position
        self.before_take = (log.position, 0)  # the log's position, and its count of missed events

    async def take(self) -> Batch:
        return self._log.take(self)

    def put_back(self) -> None:
        self._log.put_back(self)

    async def close(self) -> None:
        self._log.detach(self)
