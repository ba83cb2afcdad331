"""The recorded figures, which let a run of some rows rewrite the page without losing the others."""

import json
from dataclasses import replace
from subprocess import check_output

from benchmarks import chart, report
from benchmarks.processes import ROOT
from benchmarks.rows import ROWS
from benchmarks.trials import Line

FILE = ROOT / "benchmarks" / "figures.json"


def recorded() -> list[Line]:
    """The recorded lines of the rows that still exist."""
    rows, entries = {row.name: row for row in ROWS}, json.loads(FILE.read_text("utf-8"))
    return [Line(rows[name], **entry) for entry in entries if (name := entry.pop("row")) in rows]


def update(measured: list[Line]) -> list[Line]:
    """Record these lines in place of their rows' earlier ones. Returns all the lines, in the order of the rows."""
    commit = check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    names, renewed = [row.name for row in ROWS], {line.row.name for line in measured}
    lines = [replace(line, commit=commit) for line in measured]
    lines += [line for line in recorded() if line.row.name not in renewed]
    lines.sort(key=lambda line: names.index(line.row.name))
    entries = [json.dumps({**vars(line), "row": line.row.name}, ensure_ascii=False) for line in lines]
    FILE.write_text("[\n" + ",\n".join(entries) + "\n]\n", "utf-8")
    return lines


def publish(lines: list[Line]) -> None:
    """Write the figures wherever the manual shows them."""
    parts = ["![The figures below as bars](benchmark.svg)", report.tables(lines), report.setting()]
    report.write_figures(ROOT / "docs" / "performance.md", "\n\n".join([*parts, report.commits(lines)]))
    report.write_figures(ROOT / "README.md", report.headline(lines))
    (ROOT / "docs" / "benchmark.svg").write_text(chart.draw(lines), "utf-8")
