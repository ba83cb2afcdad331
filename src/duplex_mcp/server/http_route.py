"""An HTTP route that is served beside the MCP paths. The HTTP layer serves it, and stdio ignores it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from inspect import Parameter
from typing import Any, Protocol, TypeAlias, cast

from duplex_mcp.server.context import Context
from duplex_mcp.server.features.dependencies import Dependencies, Depends, Overrides
from duplex_mcp.server.features.function import dependency_marker
from duplex_mcp.server.features.signature import body_of, name_of, signature_of
from duplex_mcp.server.runtime.call import RouteCall

RouteHandler: TypeAlias = Callable[..., object]

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
# These types of path parameter are the ones that both Litestar and FastAPI know.
_SEGMENT = re.compile(r"[^{}?#\s]+|\{[A-Za-z_]\w*(:(str|int|float|uuid|path))?\}", re.ASCII)


class _ServerOfRoute(Protocol):
    def overrides_for(self, ctx: Context) -> Overrides: ...


class HTTPRoute:
    """An HTTP route of a server, an extension or a provider. Only known callers reach it, unless it is `public`.

    Args:
        path: It may have parameters, as in "/files/{name}" or "/orders/{id:int}". They are in `request.path_params`.
        handler: Takes what it needs of Litestar's `Request`, the `Context` and `Depends`. It returns text, JSON data,
            None, or a response of Litestar or Starlette. If it is not async, it runs in a thread.
        methods: HEAD comes with GET.
        public: Anyone may call it: `auth`, `identify`, guards and the application's middleware do not apply.
        scopes: The scopes that a caller needs.
    """

    def __init__(
        self,
        path: str,
        handler: RouteHandler,
        *,
        methods: Collection[str] = ("GET",),
        public: bool = False,
        scopes: Collection[str] = (),
    ) -> None:
        segments = [each for each in path.split("/") if each]
        if not path.startswith("/") or not all(map(_SEGMENT.fullmatch, segments)):
            raise ValueError(f'A route needs a path like "/health" or "/orders/{{id:int}}", not {path!r}')
        self.path = "/" + "/".join(re.sub(r"^\{(\w+)\}$", r"{\1:str}", each) for each in segments)
        self.handler = handler
        self.methods = frozenset(each.upper() for each in ([methods] if isinstance(methods, str) else methods))
        if not self.methods or not self.methods.issubset(METHODS):
            raise ValueError(f"The route {path} takes methods among {', '.join(METHODS)}, not {methods!r}")
        if not isinstance(public, bool):
            raise TypeError(f"public is True or False, not {public!r}")
        self.public = public
        self.scopes = frozenset([scopes] if isinstance(scopes, str) else scopes)
        if public and self.scopes:
            raise ValueError(f"The route {path} is public, so it cannot need scopes")
        if inspect.isgeneratorfunction(body := body_of(handler)) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{name_of(handler)} is a generator: to stream, return a streaming response")
        # The handler is run as a dependency is, so that the two can take the same things.
        self._result = Parameter("result", Parameter.KEYWORD_ONLY, default=Depends(handler))
        self._injector = Dependencies(
            _RequestInjector(handler), {}, lambda ctx: cast(_ServerOfRoute, ctx._owner).overrides_for(ctx)
        )
        try:
            self._injector.provides(self._result)
        except TypeError as error:
            problem = f"{name_of(handler)} serves a route, so it takes only the request, the Context and Depends"
            raise TypeError(f"{problem}. {error}") from error

    def __repr__(self) -> str:
        return f"<HTTPRoute {' '.join(sorted(self.methods))} {self.path}>"


def run_handler(route: HTTPRoute, ctx: Context) -> AbstractAsyncContextManager[dict[str, Any]]:
    """Gives what the handler returns, under "result". Its dependencies stay open until the block ends."""
    return route._injector.provide([route._result], ctx)


class _RequestInjector:
    """Gives the HTTP request to a parameter named `request`, and to the handler's first under any name."""

    def __init__(self, handler: RouteHandler) -> None:
        first = next(iter(signature_of(handler).parameters.values()), None)
        if first and first.kind is first.VAR_POSITIONAL:
            raise TypeError(f"{name_of(handler)} does not say what it takes: decorate a wrapper with functools.wraps")
        self._first = first.name if first and first.default is first.empty and first.name != "ctx" else None

    def provides(self, parameter: Parameter) -> bool:
        marker = dependency_marker(parameter)  # a class of requests is one too
        return parameter.name in ("request", self._first) and (marker is None or isinstance(marker, type))

    def provide(self, parameters: Sequence[Parameter], ctx: Context) -> AbstractAsyncContextManager[dict[str, Any]]:
        return nullcontext({each.name: cast(RouteCall, ctx._call).request for each in parameters})

    async def check(self, parameters: Sequence[Parameter], ctx: Context) -> None:
        """A route has no later steps."""
