"""The interface through which a server gains a capability that the core does not have."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias

from duplex_mcp.protocol.errors import INVALID_PARAMS, MCPError, ToolError
from duplex_mcp.protocol.jsonrpc import JSONObject, Response
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.base import Feature, Provider
from duplex_mcp.server.http_route import HTTPRoute
from duplex_mcp.server.runtime.services import Services
from duplex_mcp_types import Model, RequestParams, Result
from duplex_mcp_types.matrix import REVISIONS, Method, Shape

CallNext: TypeAlias = Callable[[], Awaitable[JSONObject]]
"""What middleware awaits to run the rest of the call and get its result."""
Middleware: TypeAlias = Callable[[Context, CallNext], Awaitable[object]]
"""Returns the result as wire data or as its model, or what the tool, prompt or resource could have returned."""
ErrorHook: TypeAlias = Callable[[Context, BaseException], Awaitable[object] | ToolError | MCPError | object]
"""Is told of an unexpected exception. It may return or raise a ToolError or an MCPError for the client to get."""
Rewrite: TypeAlias = Callable[[JSONObject], JSONObject | None]
"""Gets a request's params before they are validated. It returns others to serve in their place, or None."""


class Route(NamedTuple):
    """A method's handler, which gets `ctx` and the validated params, and the types and revisions of the method."""

    handler: Callable[[Context, Any], Awaitable[JSONObject]]
    params: Shape = RequestParams
    result: type[Model] = Result
    revisions: Collection[str] = REVISIONS
    is_request: bool = True
    capability: str | None = None
    takes_input: bool = False
    while_draining: bool = False
    """Whether a stateless request is still served while the worker shuts down."""
    urgent: bool = False
    """Whether it is a ping, an answer or a cancellation, which a full worker and a rate limit let through."""
    resumes_call: bool = False
    """Whether it continues a call that has passed through middleware already."""
    checks_access: bool = False
    """Whether its handler checks access to each feature that it serves. If not, it is guarded as a custom method is."""
    rewrite: Rewrite | None = None

    @classmethod
    def of(
        cls,
        method: Method,
        handler: Callable[[Context, Any], Awaitable[JSONObject]],
        *,
        while_draining: bool = False,
        urgent: bool = False,
    ) -> "Route":
        """The route for a method of a generated table."""
        return cls(
            handler,
            method.params,
            method.result or Result,
            method.from_client,
            method.is_request,
            method.capability if method.is_request else None,
            method.takes_input,
            while_draining,
            urgent,
        )


class Extension(Protocol):
    """A capability that a server gains by `Server(extensions=[...])`. Subclass it, and override what you need.

    In its methods and hooks, `ctx.state` is what its own lifespan yielded.
    """

    identifier: str
    """Its key under the capability `extensions`, such as "com.example/audit"."""

    settings: Mapping[str, object] | None = {}
    """The value under that key. With None, clients are not told of the extension."""

    in_sessions: bool = False
    """Whether clients of the session era are told of it too, though their revisions define no `extensions`."""

    provider: Provider | None = None
    """Features that it adds to the server."""

    routes: Collection[HTTPRoute] = ()
    """HTTP routes that it adds to the server."""

    options: Collection[str] = ()
    """The keywords that it adds to the decorators. A feature has their values in `feature.options`."""

    prefix: str | None = None
    """The start of each `requestState`, and each id of a request to a client, that it makes by itself."""

    def configure(self, options: dict[str, Any]) -> None:
        """Check or change a decorator's options. It is called when one of the extension's own is among them."""
        return

    def methods(self) -> Mapping[str, Callable[..., object] | Route]:
        """The methods that it serves: functions as for `@server.method`, or routes."""
        return {}

    def middleware(self) -> Mapping[str, Middleware]:
        """For methods of the protocol or of other extensions, what to wrap their handlers in."""
        return {}

    def rewrites(self) -> Mapping[str, Rewrite]:
        """For methods of the protocol, what makes one request stand for another. An included server's are not used.

        Middleware, the check of access and everything after them see only the new params.
        """
        return {}

    def wraps_calls_of(self, feature: Feature) -> bool:
        """Whether `around_call` has anything to do for this feature. The answer is kept."""
        return type(self).around_call is not Extension.around_call

    async def around_call(self, ctx: Context, feature: Feature, call_next: CallNext) -> JSONObject:
        """Wrap the run of a tool, prompt or resource, after its access and arguments have been checked."""
        return await call_next()

    async def resume(self, ctx: Context) -> JSONObject:
        """Serve a retry whose `requestState` starts with `prefix`. No middleware has run, and nothing is verified."""
        raise MCPError(INVALID_PARAMS, "Invalid requestState")

    async def take_answer(self, ctx: Context, response: Response) -> None:
        """Take a session's response to a request whose id starts with `prefix`, on whichever worker it arrives."""
        return

    def lifespan(self, services: Services) -> AbstractAsyncContextManager[object]:
        """Entered by each worker, after the lifespans of its servers and providers."""
        return nullcontext()
