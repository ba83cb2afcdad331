"""Who is in which group, and the `visible` rule that admits some of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING

from duplex_mcp.auth.issuer import ClaimPath, as_tuple, claim_at
from duplex_mcp.protocol.principal import Principal

if TYPE_CHECKING:
    from duplex_mcp.server.context import Context

EVERYONE = "*"


class Groups:
    """The groups of a server's users, from a table, from a claim of their tokens, or from both.

    Args:
        users: Each user's groups, by the user's name. No user may have a group's name.
        claim: The claim that holds more groups, as a list or as one name. Join names with dots for a nested claim.
        name_of: Gives a principal's name in `users`, or None. By default, its subject.
    """

    def __init__(
        self,
        users: Mapping[str, Iterable[str]] | None = None,
        *,
        claim: ClaimPath | None = None,
        name_of: Callable[[Principal], str | None] = attrgetter("subject"),
    ) -> None:
        self._name_of = name_of
        self.replace(users or {}, claim=claim)

    def replace(self, users: Mapping[str, Iterable[str]], *, claim: ClaimPath | None = None) -> None:
        """Use this table and claim from now on, also in the rules that `allow` has made."""
        table = {name: frozenset(as_tuple(groups)) for name, groups in users.items()}
        groups = frozenset[str]().union(*table.values())
        if EVERYONE in table.keys() | groups:
            raise ValueError(f"{EVERYONE!r} stands for everyone, and cannot be the name of a user or a group")
        if clashes := groups & table.keys():
            raise ValueError(f"{min(clashes)!r} is the name of both a user and a group: rename one of them")
        self._users, self._claim = table, claim

    def of(self, principal: Principal | None) -> frozenset[str]:
        """The groups that a principal is in now."""
        if principal is None:
            return frozenset()
        listed = self._users.get(self._name_of(principal) or "", frozenset())
        if self._claim is None:
            return listed
        claimed = claim_at(principal.claims, self._claim)
        names = [
            str(each) for each in (claimed if isinstance(claimed, list) else [claimed]) if type(each) in (str, int)
        ]
        # Whoever may name a group at the identity provider must not get a listed user's rights by that.
        return listed.union(name for name in names if name not in self._users)

    def has_any(self, principal: Principal | None, names: Collection[str]) -> bool:
        """Whether a principal is one of these users, or in one of these groups. "*" is everyone who is signed in."""
        if principal is None:
            return False
        name = self._name_of(principal)
        return EVERYONE in names or (name in self._users and name in names) or not self.of(principal).isdisjoint(names)

    def allow(self, *names: str) -> Callable[[Context, object], bool]:
        """A `visible` rule that shows a feature only to these groups and users. A user must be listed in `users`."""
        if not all(isinstance(name, str) for name in names):
            raise TypeError('allow takes each name as an argument, as in groups.allow("data", "ann")')
        return _Allow(self, frozenset(names))


@dataclass(frozen=True, slots=True)
class _Allow:
    groups: Groups
    names: frozenset[str]

    def __call__(self, ctx: Context, feature: object = None) -> bool:
        return self.groups.has_any(ctx.principal, self.names)
