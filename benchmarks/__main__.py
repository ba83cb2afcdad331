"""`python -m benchmarks`."""

import resource
import signal
import sys
import time

import click
import uvloop

from benchmarks import record, report
from benchmarks.answers import BenchmarkError
from benchmarks.processes import CONTENDERS, OURS
from benchmarks.rows import ROWS
from benchmarks.trials import Line, Row, measure

DESCRIPTORS = 12_000  # the broadcast row holds 11,000 streams


def _choose_rows(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> list[Row]:
    known = [(row, {row.name, row.family}) for row in ROWS]
    if unknown := set(names).difference(*(aliases for _, aliases in known)):
        raise click.BadParameter(f"{min(unknown)} is none of {', '.join(row.name for row in ROWS)}")
    return [row for row, aliases in known if not names or aliases.intersection(names)]


def _choose_contenders(_: click.Context, __: click.Parameter, text: str) -> list[str]:
    names = [OURS if name == "ours" else name for name in text.replace(",", " ").split()]
    if unknown := set(names).difference(CONTENDERS):
        raise click.BadParameter(f"{min(unknown)} is none of ours, {', '.join(CONTENDERS)}")
    return names or list(CONTENDERS)


@click.command(epilog="\b\nRows:\n" + "\n".join(f"  {row.name:<17} {row.title}" for row in ROWS))
@click.argument("rows", metavar="[ROW ...]", nargs=-1, callback=_choose_rows)
@click.option("--quick", is_flag=True, help="Fewer and shorter rounds.")
@click.option("--only", metavar="NAMES", default="", callback=_choose_contenders, help="Such as ours,mcp,floor.")
@click.option("--write", is_flag=True, help="Renew these rows in docs/performance.md, its chart and the README.")
def main(rows: list[Row], quick: bool, only: list[str], write: bool) -> None:
    """Measure duplex-mcp beside the other Python SDKs. A ROW without its era, such as `call`, means both eras."""
    if sys.platform != "linux":
        raise click.ClickException("The benchmark reads other processes' CPU clocks, which needs Linux.")
    if write and (quick or set(only) != set(CONTENDERS)):
        raise click.UsageError("--write records whole rows at full length: leave out --quick and --only.")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(DESCRIPTORS, hard)), hard))  # the servers inherit it

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # which ends the servers too

    rounds, seconds = (3, 0.2) if quick else (5, 1.0)
    lines: list[Line] = []
    failed: list[str] = []
    for row in rows:
        start = time.monotonic()
        try:
            lines += uvloop.run(measure(row, only=only, rounds=rounds, seconds=seconds))
            click.echo(f"{row.name}: done in {time.monotonic() - start:.0f} s", err=True)
        except BenchmarkError as error:
            failed.append(row.name)
            click.echo(f"{row.name}: failed for {error}", err=True)

    click.echo(f"\n{report.tables(lines)}\n\n{report.setting()}")
    if failed:
        raise click.ClickException(f"Not measured: {', '.join(failed)}.{' Nothing was written.' if write else ''}")
    if write:
        record.publish(record.update(lines))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
