"""What is measured. docs/performance.md gives the method of each row."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.answers import tool_names
from benchmarks.caller import SESSION, STATELESS, Caller
from benchmarks.measures.backends import lone_session_call, session_call, throughput
from benchmarks.measures.clients import client_cpu
from benchmarks.measures.code import program_cpu
from benchmarks.measures.durable import DATABASES, bare_workflow_cpu, durable_call_cpu, waiting_calls
from benchmarks.measures.gateways import command_cpu, gateway_cpu, ruled_gateway_cpu, server_and_client_cpu
from benchmarks.measures.openapi import FILES as OPENAPI_SERVERS
from benchmarks.measures.openapi import first_list
from benchmarks.measures.scaling import broadcast_cpu, result_time
from benchmarks.measures.search import search_cpu
from benchmarks.measures.servers import authenticated_cpu, cpu_of, first_answer, idle_memory, server_cpu
from benchmarks.processes import CONTENDERS, FLOOR, OURS, serve_go, serve_under_uvicorn
from benchmarks.trials import Row

ERAS = {"stateless": STATELESS, "session": SESSION}
NO_SESSIONS = {"litestar-mcp": f"it has no sessions, and speaks only {STATELESS}"}


def _versus(
    name: str, title: str, trial: Callable[..., Any], not_served: dict[str, str], *, floor: bool = True, **options: Any
) -> Row:
    names = [name for name in CONTENDERS if name not in not_served and (floor or name != FLOOR)]
    trials = {name: partial(trial, name) for name in names}
    return Row(name=name, title=title, trials=trials, not_served=not_served, **options)


def _shapes_of_a_server() -> Iterator[Row]:
    """What a real server adds to a bare call."""
    for era, revision in ERAS.items():
        bare = partial(server_cpu, OURS, revision, Caller.add)
        trials = {"bare": bare, "team's": partial(authenticated_cpu, OURS, revision)}
        title = f"Server CPU per call with a JWT, an include, middleware and a rule, {era}"
        yield Row(name=f"team-{era}", title=title, trials=trials)

        trials = {"run": bare, "uvicorn": partial(cpu_of, serve_under_uvicorn, revision, Caller.add)}
        title = f"Server CPU per call under plain uvicorn, {era}"
        yield Row(name=f"uvicorn-{era}", title=title, trials=trials)

        if revision == STATELESS:  # the Go server has no sessions
            trials = {"Go": partial(cpu_of, serve_go, revision, Caller.add_by_query), "ours": bare}
            yield Row(name="go", title="Server CPU per call beside a server in Go", trials=trials)

        trials = {"async": bare, "sync": partial(bare, variant="_sync")}
        yield Row(name=f"sync-{era}", title=f"Server CPU per call, {era}", trials=trials)

        for noun, action in (("call", Caller.add), ("read", Caller.read)):
            sized = partial(server_cpu, OURS, revision, action, variant="_many")
            trials = {
                "10 and 10": partial(sized, BENCH_SEARCHES="9", BENCH_TEMPLATES="10"),
                "10,000 and 1,000": partial(sized, BENCH_SEARCHES="9999", BENCH_TEMPLATES="1000"),
            }
            title = f"Server CPU per {noun} among tools and templates, {era}"
            yield Row(name=f"many-{noun}-{era}", title=title, trials=trials)


def _rows() -> Iterator[Row]:
    absent = {"stateless": {}, "session": NO_SESSIONS}
    for era, revision in ERAS.items():
        trials = {name: partial(authenticated_cpu, name, revision) for name in (OURS, "mcp", "fastmcp")}
        title = f"Server CPU per authenticated, included call, {era}"
        yield Row(name=f"auth-{era}", title=title, trials=trials)

    for era, revision in ERAS.items():
        trial = partial(server_cpu, revision=revision, action=Caller.add)
        yield _versus(f"call-{era}", f"Server CPU per call, {era}", trial, absent[era])

    for era, revision in ERAS.items():
        streaming = {"BENCH_STREAMING": "1"} if revision == SESSION else {}
        trial = partial(server_cpu, revision=revision, action=Caller.ask, **streaming)
        title = f"Server CPU per call that elicits, {era}"
        yield _versus(f"elicit-{era}", title, trial, absent[era], floor=False)

    for era, revision in ERAS.items():
        action = partial(Caller.list_tools, names=tool_names(198, "add", "ask"))
        trial = partial(server_cpu, revision=revision, action=action, clients=4, BENCH_SEARCHES="198")
        title = f"Server CPU per list of 200 tools, {era}"
        yield _versus(f"list-{era}", title, trial, absent[era], floor=False)

    for era, revision in ERAS.items():
        action = partial(Caller.list_tools, names=tool_names(499, "add"))
        trial = partial(server_cpu, revision=revision, action=action, clients=4, variant="_team", BENCH_SEARCHES="499")
        title = f"Server CPU per filtered list of 500 tools, {era}"
        yield _versus(f"filtered-{era}", title, trial, absent[era], floor=False)

    yield from _shapes_of_a_server()

    yield _versus("memory", "Memory per idle session", idle_memory, NO_SESSIONS, is_slow=True)

    def spawn(contender: str) -> Any:
        return first_answer(contender, has_sessions=contender not in NO_SESSIONS)

    yield _versus("stdio", "Spawn to first answer on stdio", spawn, {})

    for era, revision in ERAS.items():
        trial = partial(client_cpu, revision=revision)
        yield _versus(f"client-{era}", f"Client CPU per call, {era}", trial, absent[era])

    for era, revision in ERAS.items():
        trials = {"aiohttp POST": partial(client_cpu, FLOOR, revision), "Client": partial(client_cpu, OURS, revision)}
        yield Row(name=f"overhead-client-{era}", title=f"A client's call over a bare POST, {era}", trials=trials)

    for era, revision in ERAS.items():
        trials = {name: partial(gateway_cpu, name, revision) for name in (OURS, "fastmcp")}
        yield Row(name=f"gateway-{era}", title=f"Gateway CPU per call, {era}", trials=trials)

    for era, revision in ERAS.items():
        trials = {"server + client": partial(server_and_client_cpu, revision)}
        trials["gateway"] = partial(gateway_cpu, OURS, revision)
        title = f"Gateway CPU per call, {era}"
        yield Row(name=f"overhead-gateway-{era}", title=title, trials=trials)

    for era, revision in ERAS.items():
        trials = {"plain": partial(gateway_cpu, OURS, revision), "with rules": partial(ruled_gateway_cpu, revision)}
        title = f"Gateway CPU per call with rules, a changed tool and the audit log, {era}"
        yield Row(name=f"rules-gateway-{era}", title=title, trials=trials)

    trials = {"Rust": partial(command_cpu, True), "ours": partial(command_cpu, False)}
    yield Row(name="rust", title="Gateway CPU per call beside a gateway in Rust", trials=trials)

    trials = {"Rust": partial(command_cpu, True, 10), "ours": partial(command_cpu, False, 10)}
    yield Row(name="rust-large", title="Gateway CPU for a result of 10 MiB, beside a gateway in Rust", trials=trials)

    trials = {name: partial(first_list, name) for name in OPENAPI_SERVERS}
    title = "GitHub's OpenAPI, start to first list"
    yield Row(name="openapi", title=title, trials=trials, is_slow=True)

    trials = {name: partial(search_cpu, name, 1241) for name in (OURS, "fastmcp")}
    yield Row(name="search", title="Server CPU per search of 1,241 tools", trials=trials)

    trials = {f"{tools:,} tools": partial(search_cpu, OURS, tools) for tools in (1241, 12_000)}
    yield Row(name="many-search", title="Server CPU per search", trials=trials)

    trials = {name: partial(program_cpu, name) for name in (OURS, "fastmcp")}
    yield Row(name="code", title="CPU per program of ten calls among 1,241 tools", trials=trials)

    trials = {f"{streams:,} streams": partial(broadcast_cpu, streams) for streams in (1000, 10_000)}
    yield Row(name="broadcast", title="Server CPU per delivery of a broadcast", trials=trials)

    for era, revision in ERAS.items():
        trials = {f"{size} MiB": partial(result_time, size, revision) for size in (1, 10)}
        yield Row(name=f"large-{era}", title=f"Time for a large result, {era}", trials=trials)

    trials = {"memory": partial(session_call, on_redis=False), "Redis": partial(session_call, on_redis=True)}
    yield Row(name="redis", title="Session call", trials=trials)

    trials = {"memory": partial(lone_session_call, on_redis=False), "Redis": partial(lone_session_call, on_redis=True)}
    yield Row(name="alone", title="Session call, one client", trials=trials)

    trials = {"1 worker": partial(throughput, 1), "2 workers": partial(throughput, 2)}
    yield Row(name="workers", title="Throughput on Redis", trials=trials)

    for database in DATABASES:
        for style in ("async", "sync"):
            trials = {f"{style} DBOS": partial(bare_workflow_cpu, database, style)}
            trials["durable call"] = partial(durable_call_cpu, database)
            name, title = f"durable-{database.lower()}-{style}", f"Two steps on {database}"
            yield Row(name=name, title=title, trials=trials)

    for database in DATABASES:
        trials = {f"{calls:,} waiting": partial(waiting_calls, database, calls) for calls in (1, 10_000)}
        name, title = f"waiting-{database.lower()}", f"Durable calls on {database}"
        yield Row(name=name, title=title, trials=trials, is_slow=True, step_timeout=1800)


ROWS = list(_rows())
