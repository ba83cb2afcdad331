"""An HTTP route that is served beside the MCP paths. The HTTP layer serves it, and stdio ignores it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypeAlias

from duplex_mcp.server.features.function import dependency_marker
from duplex_mcp.server.features.signature import accepts, name_of, signature_of

if TYPE_CHECKING:
    from litestar import Request

RouteHandler: TypeAlias = "Callable[[Request[Any, Any, Any]], object] | Callable[[], object]"

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
# These types of path parameter are the ones that both Litestar and FastAPI know.
_SEGMENT = re.compile(r"[^{}?#\s]+|\{[A-Za-z_]\w*(:(str|int|float|uuid|path))?\}", re.ASCII)


class HTTPRoute:
    """An HTTP route of a server, an extension or a provider. Only known callers reach it, unless it is `public`.

    Args:
        path: It may have parameters, as in "/files/{name}" or "/orders/{id:int}". They are in `request.path_params`.
        handler: Takes Litestar's `Request`, or nothing. It returns text, JSON data, None, or a response of Litestar
            or Starlette. If it is not async, it runs in a thread.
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
        signature = signature_of(handler)
        self.takes_request = bool(signature.parameters)
        # A dependency's marker would otherwise be passed as if it were the default value.
        has_marker = any(
            dependency_marker(each.replace(annotation=each.empty)) for each in signature.parameters.values()
        )
        if has_marker or not accepts(signature, ["request"] * self.takes_request, []):
            raise TypeError(f"{name_of(handler)} serves a route, so it takes only the request, or nothing")

    def __repr__(self) -> str:
        return f"<HTTPRoute {' '.join(sorted(self.methods))} {self.path}>"
