"""Every size, count and wait that a server bounds. The table in docs/limits.md says what happens past each."""

from dataclasses import dataclass, fields

MIB = 1024 * 1024


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """A server's limits. Times are in seconds, and a refusal names the field that caused it."""

    # One message
    body_bytes: int = 32 * MIB
    nesting: int = 128
    extra_containers: int = 60_000
    metadata_values: int = 20_000
    batch_size: int = 100
    uri_length: int = 8192
    request_state_bytes: int = 1 * MIB
    page_size: int = 1000
    page_bytes: int = 8 * MIB
    call_depth: int = 16

    # One session
    sessions: int = 100_000
    session_idle_timeout: float = 3600.0
    session_calls: int = 1000
    pending_requests: int = 1000
    subscriptions: int = 1000
    buffer_messages: int = 10_000
    buffer_bytes: int = 32 * MIB
    replay_timeout: float = 300.0

    # One request to a client, where no timeout is given
    delivery_timeout: float = 30.0
    question_timeout: float = 600.0

    # One user's ctx.store
    store_keys: int = 1000
    store_bytes: int = 4 * MIB
    store_ttl: float = 30 * 86_400.0

    # One user of a Login
    logins_per_user: int = 100
    login_bytes: int = 128 * 1024

    # One worker
    memory_bytes: int = 512 * MIB
    calls: int = 10_000
    suspended_calls: int = 5000
    retry_cache_bytes: int = 64 * MIB
    tasks: int = 100_000
    task_timeout: float = 86_400.0
    task_retention: float = 3600.0
    listeners: int = 20_000
    threads: int = 40
    waiting_threads: int = 256
    provider_timeout: float = 10.0
    lifespan_timeout: float = 120.0

    # Workers that share a Redis
    redis_bytes: int = 8192 * MIB
    redis_replay_bytes: int = 384 * MIB
    worker_timeout: float = 4.0
    stall_timeout: float = 60.0

    # One caller, in one worker
    caller_share: float = 0.9
    rate_limit: float | None = None
    rate_burst: int = 100

    # Durable calls
    durable_calls: int = 100_000
    durable_running: int = 1000
    durable_rounds: int = 1000
    durable_bytes: int = 128 * MIB
    durable_timeout: float = 5.0
    durable_lease: float = 5.0

    # CodeMode's programs
    program_bytes: int = 256 * 1024
    program_cpu: float = 10.0
    program_timeout: float = 300.0
    program_memory_bytes: int = 256 * MIB
    program_calls: int = 1000
    program_argument_bytes: int = 8 * MIB
    program_output_bytes: int = 1 * MIB
    programs: int = 1000
    programs_per_caller: int = 100
    sandboxes: int = 4

    # One connection
    keep_alive_interval: float = 15.0
    read_timeout: float = 60.0
    write_timeout: float = 30.0
    shutdown_grace: float = 20.0

    # Under `duplex-mcp run`
    header_bytes: int = 128 * 1024
    pipelined_requests: int = 100
    exit_timeout: float = 20.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if not isinstance(value, int if field.type is int else int | float) or not 0 < value < float("inf"):
                kind = "integer" if field.type is int else "number"
                raise ValueError(f"Limits.{field.name} must be a positive {kind}, not {value!r}")
        if self.caller_share > 1:
            raise ValueError(f"Limits.caller_share must be a fraction of at most 1, not {self.caller_share!r}")
