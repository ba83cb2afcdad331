"""The provider behind a server's decorators."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any, Generic, TypeVar

from duplex_mcp.protocol.errors import INTERNAL_ERROR, MCPError
from duplex_mcp.protocol.uris import normal_uri
from duplex_mcp.server.context import Context
from duplex_mcp.server.features.base import KINDS, Feature, FeatureKind, Page
from duplex_mcp.server.features.decorated import Resource
from duplex_mcp.server.features.include import Candidate, Match, MountPath, Reference, Source, seen_through
from duplex_mcp.server.features.listing import invalid_cursor
from duplex_mcp.server.features.uri_template import TemplateIndex

F = TypeVar("F")


class DefinitionError(MCPError):
    """A mistake in a feature, which stops the server's start."""

    def __init__(self, message: str) -> None:
        super().__init__(INTERNAL_ERROR, message)


class Registry(Generic[F]):
    """Features by key. They are built when the server starts, since only then are the host's dependencies known."""

    def __init__(self, noun: str, on_change: Callable[[], None]) -> None:
        self._noun = noun
        self._on_change = on_change
        self._makers: dict[str, tuple[int, Callable[[], F]]] = {}
        self._built: dict[str, F] = {}
        self._numbers = count()
        self.version = object()  # replaced at each change, so that what was made from the features can tell
        self.offered = False  # stays true once empty again: clients were told of the capability

    def add(self, key: str, make: Callable[[], F], *, build: bool) -> None:
        if key in self._makers:
            raise ValueError(f"There is already a {self._noun} {key!r}: remove it first")
        if build:
            self._built[key] = make()
        self._makers[key] = (next(self._numbers), make)
        self.offered = True
        self.version = object()
        self._on_change()

    def remove(self, key: str) -> None:
        if key not in self._makers:
            raise KeyError(f"There is no {self._noun} {key!r}")
        del self._makers[key]
        self._built.pop(key, None)
        self.version = object()
        self._on_change()

    def forget_builds(self) -> None:
        self._built.clear()
        self.version = object()

    def __contains__(self, key: str) -> bool:
        return key in self._makers

    def get(self, key: str) -> F | None:
        feature = self._built.get(key)
        if feature is None and key in self._makers:
            try:
                feature = self._built[key] = self._makers[key][1]()
            except (TypeError, ValueError) as error:
                raise DefinitionError(f"The server's {self._noun} {key!r} is defined wrongly: {error}") from error
        return feature

    def keys(self) -> Collection[str]:
        return self._makers.keys()

    def page(self, start: int, size: int) -> tuple[list[F], int | None]:
        """Up to `size` from the number `start` on, and the number of the next.

        Numbers only grow, so one marks a place in the list whatever is added or removed.
        """
        rest = [(number, key) for key, (number, _) in list(self._makers.items()) if number >= start]
        features = [feature for _, key in rest[:size] if (feature := self.get(key)) is not None]
        return features, rest[size][0] if len(rest) > size else None

    def __iter__(self) -> Iterator[F]:
        keys = list(self._makers)  # a copy, since a tool may add one from its thread
        return (feature for key in keys if (feature := self.get(key)) is not None)


class DecoratedFunctions(Source):
    """The functions that a server's decorators registered. They are the same for every caller, and need no waiting."""

    is_fixed = True

    def __init__(self, on_change: Callable[[FeatureKind | None], None]) -> None:
        self.registries: dict[str, Registry[Any]] = {
            kind: Registry("resource template" if kind == "template" else kind, partial(on_change, kind))
            for kind in KINDS
        }
        self.registries["method"] = Registry("method", partial(on_change, None))
        self._indexed: tuple[object, TemplateIndex[Resource]] | None = None  # with the registry's version

    @property
    def kinds(self) -> Collection[str]:  # type: ignore[override]
        return [kind for kind in KINDS if self.registries[kind].offered]

    def keys(self, kind: FeatureKind) -> Collection[str]:
        return self.registries[kind].keys()

    def has_functions(self, kind: FeatureKind) -> bool:
        return bool(self.keys(kind))

    def candidates(
        self, reference: Reference, match: Match, path: MountPath, runs_middleware: bool
    ) -> Iterable[Candidate]:
        kind, key = reference
        if kind in ("resource", "template"):
            key = normal_uri(key)
        found: Iterable[Feature | None] = ()
        if match is Match.EXACT:
            found = [self.registries[kind].get(key)]
        elif match is Match.TEMPLATE and kind == "resource":
            found = self._templates_matching(key)
        elif match is Match.TEMPLATE and kind == "template":  # a client may ask to complete a plain resource
            found = [self.registries["resource"].get(key)]
        return (seen_through(path, feature) for feature in found if feature)

    def _templates_matching(self, uri: str) -> Iterator[Feature]:
        indexed, templates = self._indexed, self.registries["template"]
        if indexed is None or indexed[0] is not templates.version:
            indexed = self._indexed = templates.version, TemplateIndex((each.template, each) for each in templates)
        return (resource for resource, _ in indexed[1].matches(uri))

    async def list(self, kind: FeatureKind, ctx: Context, cursor: str | None) -> Page:
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
            raise invalid_cursor(cursor)
        features, rest = self.registries[kind].page(int(cursor or 0), ctx._services.limits.page_size)
        return Page(features, None if rest is None else str(rest))
