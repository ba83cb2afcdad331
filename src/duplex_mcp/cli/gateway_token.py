"""The token and the key of the user's own gateways, and the lock files by which a client command knows one of them."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

import click
from filelock import FileLock, Timeout

_held: list[FileLock] = []  # until the process ends


def _folder() -> Path:
    return Path(click.get_app_dir("duplex-mcp"))


def _lock_for(host: str, port: int) -> FileLock:
    return FileLock(_folder() / f"gateway-{quote(host, safe='')}-{port}.lock", mode=0o600, thread_local=False)


def stored_token() -> str:
    """The token in the user's file, which is made at the first start."""
    return _stored_secret("token", "Set DUPLEX_MCP_TOKEN")


def stored_key() -> str:
    """The key that stands in for a file's `secret_keys`."""
    return _stored_secret("key", "Give the gateway's file `secret_keys`")


def _stored_secret(kind: str, way_out: str) -> str:
    path = _folder() / f"gateway-{kind}"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=10, mode=0o600):  # two gateways may start together
            if not (path.exists() and path.read_text().strip()):
                path.touch(mode=0o600)
                path.chmod(0o600)
                path.write_text(secrets.token_urlsafe(32) + "\n")
            if os.name == "posix" and path.stat().st_mode & 0o077:
                raise click.ClickException(f"Others can read the {kind} in {path}: delete it, and a new one is made")
            return path.read_text().strip()
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"Cannot keep the gateway's {kind} in {path}: {error}. {way_out}.") from None


def mark_serving(host: str, port: int) -> None:
    """Say, for as long as this process lives, that the gateway at this address takes the stored token."""
    with suppress(OSError):
        (lock := _lock_for(host, port)).acquire(timeout=1)
        _held.append(lock)


def own_gateway(url: str) -> tuple[str, str] | None:
    """The URL and the token, if one of this user's gateways is running there. No other server may see that token."""
    with suppress(OSError, ValueError):
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or 80
        # Another program may listen on the other address of `localhost`, so the gateway's own takes its place.
        for address in ("127.0.0.1", "::1", host) if host == "localhost" else (host,):
            if parts.scheme == "http" and parts.username is None and _is_held(_lock_for(address, port)):
                netloc = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
                return parts._replace(netloc=netloc).geturl(), stored_token()
    return None


def _is_held(lock: FileLock) -> bool:
    try:
        if os.path.exists(lock.lock_file):
            lock.acquire(blocking=False)
            lock.release()
    except Timeout:
        return True
    return False
