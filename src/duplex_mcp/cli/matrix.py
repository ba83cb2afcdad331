"""`duplex-mcp matrix`."""

import click

from duplex_mcp.cli.terminal import output_console, print_table, styled
from duplex_mcp_types.matrix import METHODS, REVISIONS, Method


@click.command()
@click.option("--revision", type=click.Choice(REVISIONS), help="Show only this one.")
def matrix(revision: str | None) -> None:
    """Show which side sends which method, and the capability that it needs."""
    console = output_console()
    for sender, receiver in (("client", "server"), ("server", "client")):
        rows = []
        for method in METHODS.values():
            revisions = sorted(method.from_client if sender == "client" else method.from_server)
            if revision in revisions if revision else revisions:
                owner = sender if method.capability_owner == "sender" else receiver
                span = [] if revision else [styled(_span(revisions))]
                rows.append([styled(method.name, "cyan"), styled(_needs(method, owner, revision)), *span])
        print_table(console, [f"Sent by the {sender}", "Needs", *([] if revision else ["Revisions"])], rows)
        if sender == "client":
            console.print()


def _needs(method: Method, owner: str, revision: str | None) -> str:
    gates = dict.fromkeys(gate.capability for gate in method.gates if not revision or revision in gate.revisions)
    lines = [f"{owner}: {method.capability}"] if method.capability else []
    return "\n".join(lines + [f"if used: {capability}" for capability in gates])


def _span(revisions: list[str]) -> str:
    first, last = revisions[0], revisions[-1]
    if len(revisions) == len(REVISIONS):
        return "all"
    if len(revisions) == 1 or revisions != [each for each in REVISIONS if first <= each <= last]:
        return ", ".join(revisions)
    return f"{first} on" if last == REVISIONS[-1] else f"to {last}" if first == REVISIONS[0] else f"{first} to {last}"
