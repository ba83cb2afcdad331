"""Rows, and the one way of running them: a warm-up, interleaved rounds, and medians."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from statistics import median

from benchmarks.answers import BenchmarkError
from benchmarks.processes import OURS, PEERS

STEP_TIMEOUT = 90
P50, P99 = "p50, ms", "p99, ms"  # figures that are shown beside the CPU

Figures = dict[str, float]  # by label, with its unit
Sampler = Callable[[float], Awaitable[Figures]]  # measures once, for about this many seconds
Trial = Callable[[], AbstractAsyncContextManager[Sampler]]


@dataclass(frozen=True, kw_only=True)
class Row:
    """Either SDKs side by side, or two set-ups of duplex-mcp, the second of which is compared with the first."""

    name: str
    title: str
    trials: Mapping[str, Trial]
    not_served: Mapping[str, str] = field(default_factory=dict)
    step_timeout: float = STEP_TIMEOUT
    is_slow: bool = False  # each sample starts afresh and takes seconds: no warm-up, and two rounds fewer

    @property
    def has_peers(self) -> bool:
        return OURS in self.trials

    @property
    def family(self) -> str:
        """The name that it shares with its variants, such as `call` for `call-session`."""
        return self.name.partition("-")[0]


@dataclass(frozen=True)
class Line:
    """One figure of a row, for each trial."""

    row: Row
    label: str
    values: dict[str, float]
    latencies: dict[str, tuple[float, float]] = field(default_factory=dict)  # p50 and p99, of each trial that has them
    commit: str = ""  # at which it was recorded

    @property
    def ratio(self) -> float | None:
        if self.row.has_peers:
            subject = self.values.get(OURS)
            base = min((value for name, value in self.values.items() if name in PEERS), default=None)
        else:
            base, subject = map(self.values.get, self.row.trials)
        return subject / base if subject is not None and base else None


async def measure(row: Row, *, only: list[str], rounds: int, seconds: float) -> list[Line]:
    names = [name for name in row.trials if (name if row.has_peers else OURS) in only]
    samples: dict[str, dict[str, list[float]]] = {}
    async with AsyncExitStack() as stack:
        samplers: dict[str, Sampler] = {}
        try:
            for name in names:
                async with asyncio.timeout(row.step_timeout):
                    samplers[name] = await stack.enter_async_context(row.trials[name]())
                    if not row.is_slow:
                        await samplers[name](seconds / 2)
            for number in range(max(1, rounds - 2) if row.is_slow else rounds):
                for name in names[::-1] if number % 2 else names:
                    gc.collect()  # the load generator's, so that none falls within a sample
                    async with asyncio.timeout(row.step_timeout):
                        for label, value in (await samplers[name](seconds)).items():
                            samples.setdefault(label, {}).setdefault(name, []).append(value)
        except TimeoutError:
            raise BenchmarkError(f"{name}: no result within {row.step_timeout} s") from None
        except (BenchmarkError, OSError) as error:
            raise BenchmarkError(f"{name}: {error}") from error
    medians = {label: {name: median(taken[name]) for name in taken} for label, taken in samples.items()}
    p50, p99 = medians.pop(P50, {}), medians.pop(P99, {})
    lines = [Line(row, label, values) for label, values in medians.items()]
    if lines:
        lines[0].latencies.update({name: (p50[name], p99[name]) for name in p50})
    return lines
