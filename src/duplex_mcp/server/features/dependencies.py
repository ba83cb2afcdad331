"""`Depends`: a parameter whose value another function gives, once for each call and on every transport."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    _AsyncGeneratorContextManager,
    _GeneratorContextManager,
    asynccontextmanager,
    contextmanager,
)
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload
from weakref import WeakKeyDictionary

from duplex_mcp.server.context import Context
from duplex_mcp.server.features.function import Injector, dependency_marker, is_context, missing_dependency
from duplex_mcp.server.features.guards import can_refuse
from duplex_mcp.server.features.signature import (
    CallableSignature,
    UnresolvedAnnotationError,
    body_of,
    local_names,
    metadata_of,
    name_of,
)
from duplex_mcp.server.runtime.call import AccessCheck, CheckAborted
from duplex_mcp.server.runtime.threads import Threads

logger = logging.getLogger("duplex_mcp")

T = TypeVar("T")

Overrides: TypeAlias = Mapping[Callable[..., object], Callable[..., object]]


@dataclass(frozen=True, eq=False, slots=True)
class Dependency:
    """What `Depends` leaves in a signature."""

    function: Callable[..., object]
    use_cache: bool
    local_names: Mapping[str, Any] = field(repr=False)


@overload
def Depends(function: Callable[..., _AsyncGeneratorContextManager[T]], /, *, use_cache: bool = True) -> T: ...


@overload
def Depends(function: Callable[..., _GeneratorContextManager[T]], /, *, use_cache: bool = True) -> T: ...


@overload
def Depends(function: Callable[..., AsyncIterator[T]], /, *, use_cache: bool = True) -> T: ...


@overload
def Depends(function: Callable[..., Iterator[T]], /, *, use_cache: bool = True) -> T: ...


@overload
def Depends(function: Callable[..., Coroutine[Any, Any, T]], /, *, use_cache: bool = True) -> T: ...


@overload
def Depends(function: Callable[..., T], /, *, use_cache: bool = True) -> T: ...


def Depends(function: Callable[..., object], /, *, use_cache: bool = True) -> object:
    """Mark a parameter, in its default or in `Annotated`, as one that `function` gives. No client can see or set it.

    Args:
        function: It may take a `Context` and dependencies of its own. If it yields, the code after the `yield` runs
            when the call ends. If it is not async, it runs in a thread.
        use_cache: Whether all that need it in one call share one value.
    """
    if not callable(function):
        raise TypeError(f"Depends takes a function, and not what it returns: {function!r:.100}")
    return Dependency(function, use_cache, local_names(function))


def _marker_of(parameter: Parameter) -> Dependency | None:
    marks = (parameter.default, *reversed(metadata_of(parameter.annotation)))
    return next((each for each in marks if isinstance(each, Dependency)), None)


class _FromHost(NamedTuple):
    """A value that the host application gives."""

    group: int
    name: str


class _Default(NamedTuple):
    """The default of a positional parameter, which keeps the place of those after it."""

    value: object


@dataclass(eq=False, slots=True)
class _Step:
    """One run of a dependency. A source of None stands for the context."""

    function: Callable[..., Any]
    is_async: bool
    yields: bool
    sources: list[tuple[Parameter, _Source]]
    can_refuse: bool | None = None
    """Whether its code has a way to refuse a caller. None until it has run."""
    reads_caller: bool | None = None
    """Whether it has ever asked who the caller is. None until it has run."""

    def with_inner(self) -> Iterator[_Step]:
        yield self
        for _, source in self.sources:
            if isinstance(source, _Step):
                yield from source.with_inner()

    @property
    def may_refuse(self) -> bool:
        """Whether a later step of a call runs it again.

        One that opens something may be a lock that the call still holds, so it runs only if it may be a guard too.
        """
        steps = [*self.with_inner()]
        from_host = any(isinstance(source, _FromHost) for step in steps for _, source in step.sources)
        is_guard = self.can_refuse or from_host or any(step.reads_caller is not False for step in steps)
        return is_guard or not any(step.yields for step in steps)


_Source: TypeAlias = _Step | _FromHost | _Default | None


class _Plan:
    """Where each value comes from, for a function's injected parameters and for their dependencies at any depth."""

    def __init__(
        self, parameters: Sequence[Parameter], host: Injector | None, names: Mapping[str, Any], overrides: Overrides
    ) -> None:
        self._host = host
        self._overrides = overrides
        self._shared: list[tuple[object, _Step]] = []  # not a dict, since a callable object need not be hashable
        self.groups: list[list[Parameter]] = []
        """What the host is asked for. It shares values within a group, so there is one unless two names clash."""
        self.sources = [(each, self._source_of(each, names, ())) for each in parameters]

    def _source_of(self, parameter: Parameter, names: Mapping[str, Any], within: tuple[object, ...]) -> _Source:
        if (marker := _marker_of(parameter)) is None:
            return self._from_host(parameter)
        function = marker.function
        override = next((new for old, new in self._overrides.items() if old == function), function)
        if override not in within:  # an override may depend on what it replaces
            function = override
        if function in within:
            raise TypeError(f"The dependency {name_of(function)} depends on itself")
        step = next((step for known, step in self._shared if known == function), None) if marker.use_cache else None
        if step is None:
            step = self._step_for(function, {**names, **marker.local_names}, (*within, function))
            if marker.use_cache:
                self._shared.append((function, step))
        return step

    def _step_for(self, function: Callable[..., Any], names: Mapping[str, Any], within: tuple[object, ...]) -> _Step:
        is_built_in = isinstance(function, type) and function.__module__ == "builtins"  # `dict` has no signature
        signature = CallableSignature((lambda: None) if is_built_in else function, names, {"Context": Context})
        sources: list[tuple[Parameter, _Source]] = []
        for parameter in signature.parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            try:
                parameter = parameter.replace(annotation=signature.annotation(parameter.name))
            except UnresolvedAnnotationError:
                if "Depends" in str(parameter.annotation):
                    raise
            if signature.by_position and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                parameter = parameter.replace(kind=parameter.POSITIONAL_ONLY)
            if not _marker_of(parameter) and is_context(parameter):
                sources.append((parameter, None))
            elif _marker_of(parameter) or (self._host and self._host.provides(parameter)):
                sources.append((parameter, self._source_of(parameter, names, within)))
            elif (marker := dependency_marker(parameter)) is not None:
                raise missing_dependency(name_of(function), parameter.name, marker)
            elif parameter.name == "ctx" and parameter.annotation is parameter.empty:
                sources.append((parameter, None))
            elif parameter.default is parameter.empty:
                raise TypeError(
                    f"The dependency {name_of(function)} takes {parameter.name!r}, which nothing gives: a client's "
                    "arguments do not reach it, so give that a default, a Depends, or the type Context"
                )
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                sources.append((parameter, _Default(parameter.default)))
        body = signature.layers[-1]
        yields = inspect.isasyncgenfunction(body) or inspect.isgeneratorfunction(body)
        is_async = inspect.iscoroutinefunction(body_of(function))
        return _Step(function, is_async, yields, sources)

    def _from_host(self, parameter: Parameter) -> _FromHost:
        for index, group in enumerate(self.groups):
            other = next((each for each in group if each.name == parameter.name), None)
            if other is None:
                group.append(parameter)
            if other in (None, parameter) or dependency_marker(other) is dependency_marker(parameter) is None:
                return _FromHost(index, parameter.name)
        self.groups.append([parameter])
        return _FromHost(len(self.groups) - 1, parameter.name)


_gates = WeakKeyDictionary[Threads, dict[int, asyncio.Semaphore]]()
"""For each worker, and by the id of each generator that is not async, what limits the threads that are opening it."""


class _Resolution:
    """One call's values. `stack` closes what they opened."""

    def __init__(self, plan: _Plan, host: Injector | None, ctx: Context, stack: AsyncExitStack) -> None:
        self._plan = plan
        self._host = host
        self._ctx = ctx
        self._stack = stack
        self._values: dict[_Step | int, Any] = {}  # those of steps, and of the host's groups

    async def value_of(self, source: _Source) -> Any:
        if source is None:
            return self._ctx
        if isinstance(source, _Default):
            return source.value
        if isinstance(source, _FromHost):
            if source.group not in self._values:
                assert self._host
                providing = self._host.provide(self._plan.groups[source.group], self._ctx)
                self._values[source.group] = await self._stack.enter_async_context(providing)
            return self._values[source.group][source.name]
        if source not in self._values:
            values = [(parameter, await self.value_of(inner)) for parameter, inner in source.sources]
            ordered = [value for each, value in values if each.kind is each.POSITIONAL_ONLY]
            named = {each.name: value for each, value in values if each.kind is not each.POSITIONAL_ONLY}
            self._values[source] = await self._watching_caller(source, partial(source.function, *ordered, **named))
            if source.can_refuse is None and any(step.yields for step in source.with_inner()):
                given = [self._ctx.state if value is self._ctx else value for _, value in values]
                source.can_refuse = can_refuse(source.function, given)
        return self._values[source]

    async def _watching_caller(self, step: _Step, function: Callable[[], Any]) -> Any:
        call = self._ctx._call
        had_seen_caller, call.has_seen_caller, call.has_seen_values = call.has_seen_caller, False, False
        try:
            value = await self._run(step, function)
            step.reads_caller = step.reads_caller or False
            return value
        finally:
            if call.has_seen_caller or call.has_seen_values:
                step.reads_caller = True
            call.has_seen_caller |= had_seen_caller

    async def _run(self, step: _Step, function: Callable[[], Any]) -> Any:
        if step.is_async or step.yields:  # calling either runs none of its code
            value = function()
        else:  # in a list, or a value that can be awaited, such as a connection pool, would be
            [value] = await self._ctx._services.threads.run(lambda: [function()], outlast_cancel=True)
        while inspect.iscoroutine(value):
            value = await value
        made = value
        if step.yields and inspect.isasyncgen(made):
            value = asynccontextmanager(lambda: made)()
        elif step.yields and inspect.isgenerator(made):
            value = contextmanager(lambda: made)()
        # Any other context manager may be a client that all calls share, which must not be closed after one.
        if isinstance(value, _AsyncGeneratorContextManager):
            step.yields = True
            return await self._enter(value)
        if isinstance(value, _GeneratorContextManager):
            step.yields = True
            return await self._enter_in_thread(step, value)
        return value

    async def _enter(self, manager: AbstractAsyncContextManager[T]) -> T:
        value = await manager.__aenter__()
        self._on_exit(manager.__aexit__)
        return value

    async def _enter_in_thread(self, step: _Step, manager: AbstractContextManager[T]) -> T:
        """Its threads are not among the pool's. Calls that wait in it for a lock could leave none for the holder."""
        services, variables, opened = self._ctx._services, copy_context(), ExitStack()

        async def in_thread(function: Callable[..., Any], *arguments: object) -> Any:
            result = services.threads.start(partial(variables.run, function, *arguments))
            try:
                return await asyncio.shield(result)
            except asyncio.CancelledError:
                await asyncio.wait([result])  # or what it goes on to open would never be closed
                raise

        self._on_exit(partial(in_thread, opened.__exit__))
        gates = _gates.setdefault(services.threads, {})
        async with gates.setdefault(id(step.function), asyncio.Semaphore(services.limits.threads)):
            value: T = await in_thread(opened.enter_context, manager)
        return value

    def _on_exit(self, close: Callable[..., Awaitable[object]]) -> None:
        async def leave(*exception: Any) -> None:
            await close(*exception)  # a dependency that catches the error does not make the call a success

        self._stack.push_async_exit(leave)


class Dependencies:
    """The `Injector` of one function. It serves `Depends`, and leaves other parameters to `host`.

    Args:
        names: The local variables that the function's postponed annotations name.
        overrides_for: Gives the overrides that apply to a call.
    """

    def __init__(
        self, host: Injector | None, names: Mapping[str, Any], overrides_for: Callable[[Context], Overrides]
    ) -> None:
        self._host = host
        self._names = names
        self._overrides_for = overrides_for
        self._is_used = False
        self._planned: tuple[Overrides, _Plan] | None = None

    def provides(self, parameter: Parameter) -> bool:
        if _marker_of(parameter) is None:
            return self._host is not None and self._host.provides(parameter)
        _Plan([parameter], self._host, self._names, {})  # so that a mistake stops the start
        self._is_used = True
        return True

    def provide(self, parameters: Sequence[Parameter], ctx: Context) -> AbstractAsyncContextManager[dict[str, Any]]:
        if self._host and not self._is_used:
            return self._host.provide(parameters, ctx)
        return self._provide(self._plan_for(parameters, ctx), ctx)

    @asynccontextmanager
    async def _provide(self, plan: _Plan, ctx: Context) -> AsyncIterator[dict[str, Any]]:
        async with AsyncExitStack() as stack:
            resolution = _Resolution(plan, self._host, ctx, stack)
            yield {parameter.name: await resolution.value_of(source) for parameter, source in plan.sources}

    async def check(self, parameters: Sequence[Parameter], ctx: Context) -> None:
        if self._host and not self._is_used:
            await self._host.check(parameters, ctx)
            return
        plan = self._plan_for(parameters, ctx)
        if self._host and (own := [parameter for parameter, source in plan.sources if isinstance(source, _FromHost)]):
            await self._host.check(own, ctx)
        steps = [step for _, source in plan.sources if isinstance(source, _Step) for step in source.with_inner()]
        async with AsyncExitStack() as stack:
            resolution = _Resolution(plan, self._host, ctx, stack)
            # A request of its own, such as a completion or one that middleware answers, holds nothing yet.
            for step in [step for step in steps if step.may_refuse or not ctx.is_access_check]:
                try:
                    await resolution.value_of(step)
                except CheckAborted:  # it asks the client, and is passed, unless it only lacks what middleware sets
                    if not (isinstance(ctx._call, AccessCheck) and ctx._call.has_values):
                        raise
                except asyncio.CancelledError:
                    if step.yields and ctx.is_access_check:
                        logger.warning(
                            "A check of access ended while it waited for the dependency %s. If that takes a lock which "
                            "the call holds, have it yield without the lock when ctx.is_access_check is true.",
                            name_of(step.function),
                        )
                    raise

    def _plan_for(self, parameters: Sequence[Parameter], ctx: Context) -> _Plan:
        overrides = self._overrides_for(ctx)
        if self._planned is None or self._planned[0] != overrides:
            self._planned = overrides, _Plan(parameters, self._host, self._names, overrides)
        return self._planned[1]
