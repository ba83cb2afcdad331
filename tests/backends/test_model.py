"""Any sequence of steps leaves each backend agreeing with a naive model."""

import asyncio
from dataclasses import dataclass, field

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from duplex_mcp.backends.base import SESSION_STREAM, Batch, Event, Kind
from duplex_mcp.protocol.errors import MCPError
from tests.backends.harness import Cluster, Listener, broadcast, new_session

MESSAGES, BYTES = 4, 12
SESSIONS = st.sampled_from("xxy")
WORKERS = st.integers(0, 1)
DATA = st.sampled_from(["a", "b", "long", "longest"])


@dataclass
class Model:
    kept: dict[int, Event] = field(default_factory=dict)
    newest: int = 0
    position: int = 0
    forgotten: int = 0
    dropped: int = 0
    reader: Listener | None = None
    deleted: bool = False

    def overfull(self):
        return len(self.kept) > MESSAGES or sum(len(event.data) for event in self.kept.values()) > BYTES

    def append(self, new):
        """False if it is refused."""
        self.newest += 1
        self.kept[self.newest] = new
        while self.overfull() and min(self.kept) <= self.position:
            self.forgotten = min(self.kept)
            del self.kept[self.forgotten]
        if self.overfull():
            for number, event in list(self.kept.items()):
                if event.kind is Kind.CHANGE and list(self.kept.values()).count(event) > 1:
                    del self.kept[number]
        for kind in (Kind.LOG, Kind.NOTICE):
            for number, event in list(self.kept.items()):
                if event.kind is kind and self.overfull():
                    del self.kept[number]
                    self.dropped += 1
        if new.kind is Kind.REQUEST and self.overfull():
            del self.kept[self.newest]
            return False
        return True

    def take(self, reader):
        if reader is not self.reader:
            return Batch([], ended=True)
        events = [(number, event.data) for number, event in self.kept.items() if number > self.position]
        missed = self.dropped + max(0, self.forgotten - self.position)
        self.position, self.dropped = max(self.position, self.forgotten, *(number for number, _ in events)), 0
        return Batch(events, missed, self.deleted)


class Machine(RuleBasedStateMachine):
    def __init__(self, run, url):
        super().__init__()
        self.run = run
        self.cluster = Cluster(url)
        self.workers = run(self.cluster.pair(buffer_messages=MESSAGES, buffer_bytes=BYTES))
        self.models = {}
        self.readers = []

    def teardown(self):
        self.run(self.cluster.stop())

    @initialize()
    def first_session(self):
        self.save("x", 0)

    @rule(session=SESSIONS, worker=WORKERS)
    def save(self, session, worker):
        self.run(new_session(self.workers[worker], id=session))
        self.models.setdefault(session, Model())

    @rule(session=st.sampled_from("yyx"), worker=WORKERS)
    def delete(self, session, worker):
        model = self.models.pop(session, None)
        assert self.run(self.workers[worker].delete_session(session)) == (model is not None)
        if model:
            model.deleted = True
            self.readers = [(listener, other) for listener, other in self.readers if other is not model]
            if model.reader:
                actual, expected = self.run(model.reader.take()), model.take(model.reader)
                assert (actual.events, actual.ended) == (expected.events, True)

    @rule(session=SESSIONS, worker=WORKERS, items=st.lists(st.tuples(st.sampled_from(Kind), DATA), max_size=5))
    def append(self, session, worker, items):
        for kind, data in items:
            event = Event(kind, data.encode())
            try:
                outcome = self.run(self.workers[worker].append(session, SESSION_STREAM, event))
            except MCPError:
                outcome = "refused"
            assert outcome == (session in self.models and (self.models[session].append(event) or "refused"))

    @rule(worker=WORKERS, kind=st.sampled_from([Kind.CHANGE, Kind.LOG, Kind.NOTICE]), data=DATA)
    def publish(self, worker, kind, data):
        self.run(self.workers[worker].publish(broadcast(data, kind)))
        for model in self.models.values():
            model.append(Event(kind, data.encode()))

    @rule(session=SESSIONS, worker=WORKERS, back=st.none() | st.integers(-1, 6))
    def attach(self, session, worker, back):
        model = self.models.get(session)
        after = None if back is None or model is None else model.newest - back
        listener = self.run(Listener.attach(self.workers[worker], session, after=after))
        assert (listener is not None) == (model is not None and 0 <= (after or 0) <= model.newest)
        if listener:
            model.reader, model.position = listener, model.position if after is None else after
            assert listener.reader.position == model.position
            self.readers.insert(0, (listener, model))

    @rule(index=st.integers(0, 2))
    def take(self, index):
        for listener, model in self.readers[: index + 1]:
            assert self.run(listener.take()) == model.take(listener)

    @rule(index=st.integers(0, 2))
    def close(self, index):
        for listener, model in self.readers[index : index + 1]:
            self.run(listener.reader.close())
            if model.reader is listener:
                model.reader = None


def test_the_backend_agrees_with_the_model(backend_url):
    options = settings(
        max_examples=80, stateful_step_count=50, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    with asyncio.Runner() as runner:
        run_state_machine_as_test(seed(5)(lambda: Machine(runner.run, backend_url)), settings=options)
