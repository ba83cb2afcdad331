"""The figures as Markdown, which reads well in a terminal too."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from shutil import which
from subprocess import check_output

import psutil

from benchmarks.processes import CONTENDERS, OURS, PEERS
from benchmarks.trials import Line

START, END = "<!-- figures -->", "<!-- /figures -->"

# The README's figures. Each field is the name of a row, and stands for its ratio.
HEADLINE = """\
- A call with a JWT, to an included server, behind middleware and a rule, costs the server {auth-session:.2f} of the
  CPU in a session, and {auth-stateless:.2f} stateless.
- A bare call costs {call-session:.2f} in a session, and {call-stateless:.2f} stateless.
- A call with one elicitation costs {elicit-session:.2f} in a session, and {elicit-stateless:.2f} stateless.
- A call costs the client {client-session:.2f} of the CPU in a session, and {client-stateless:.2f} stateless.
- The gateway takes {gateway-stateless:.2f} of the CPU of FastMCP's proxy.

Beside other languages, a bare call takes {go:.2f} times the CPU of a server in Go, and the gateway {rust:.1f} times
that of a gateway in Rust."""


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def tables(lines: list[Line]) -> str:
    parts = []
    if versus := [line for line in lines if line.row.has_peers]:
        parts.append("### Beside other SDKs\n\nThe ratio is the figure of duplex-mcp over that of the best peer.")
        parts.append(_table(["Measure", "Row", *CONTENDERS, "Ratio"], list(map(_beside_peers, versus))))
        reasons = dict.fromkeys(item for line in versus for item in line.row.not_served.items())
        parts += [f"A dash for {name} means that {reason}." for name, reason in reasons]
    if alone := [line for line in lines if not line.row.has_peers]:
        parts.append("### One set-up beside another\n\nThe ratio is the second figure over the first.")
        parts.append(_table(["Measure", "Row", "First", "Second", "Ratio"], list(map(_alone, alone))))
    if timed := [line for line in lines if len(line.latencies) > 1]:
        parts.append("### Latency\n\nThe median and the 99th percentile of the same requests, in ms.")
        parts.append(_table(["Row", "p50 / p99", "Beside"], list(map(_latency, timed))))
    return "\n\n".join(parts)


def headline(lines: list[Line]) -> str:
    return HEADLINE.format_map({line.row.name: line.ratio for line in lines})


def _beside_peers(line: Line) -> list[str]:
    row = line.row
    values = ["-" if name in row.not_served else figure(line.values.get(name)) for name in CONTENDERS]
    return [f"{row.title} ({line.label})", f"`{row.family}`", *values, figure(line.ratio)]


def _alone(line: Line) -> list[str]:
    row = line.row
    values = [f"{name}: {figure(line.values[name])}" if name in line.values else "" for name in row.trials]
    return [f"{row.title} ({line.label})", f"`{row.family}`", *values, figure(line.ratio)]


def _latency(line: Line) -> list[str]:
    """Ours beside the peer with the best p50, or the second set-up beside the first."""
    cells = {name: f"{name}: {figure(p50)} / {figure(p99)}" for name, (p50, p99) in line.latencies.items()}
    if line.row.has_peers:
        subject, base = OURS, min(cells.keys() & PEERS, key=line.latencies.__getitem__, default="")
    else:
        base, subject = line.row.trials
    return [f"`{line.row.name}`", cells.get(subject, ""), cells.get(base, "")]


def _table(head: list[str], body: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in (head, rule, *body))


def setting() -> str:
    """The versions and the hardware."""
    versions = [f"Python {platform.python_version()}"]
    for name in (OURS, *PEERS, "litestar", "pydantic", "uvicorn", "uvloop", "aiohttp"):
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    if which("redis-server"):
        redis = re.findall(r"v=(\S+)", check_output(["redis-server", "--version"], text=True))
        versions.append(f"redis-server {redis[0]}")
    models = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"Versions: {', '.join(versions)}.\n\nHardware: {models[0]}, {cores} cores, {memory:.0f} GiB, Linux."


def commits(lines: list[Line]) -> str:
    """Which rows were recorded at which commit."""
    rows: dict[str, dict[str, None]] = {}
    for line in lines:
        rows.setdefault(line.commit, {})[f"`{line.row.family}`"] = None
    return " ".join(f"Recorded at {commit}: {', '.join(names)}." for commit, names in rows.items())


def write_figures(page: Path, figures: str) -> None:
    """Replace what is between the page's two markers."""
    before, rest = page.read_text("utf-8").split(START)
    page.write_text(f"{before}{START}\n\n{figures}\n\n{END}{rest.split(END)[1]}", "utf-8")
