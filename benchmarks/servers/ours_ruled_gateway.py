"""duplex-mcp's gateway, with rules for who may use what, a changed tool and the audit log."""

import os

from duplex_mcp import Server
from duplex_mcp.extensions.audit import Audit
from duplex_mcp.gateway import Proxy

server = Server("gateway", extensions=[Audit(os.environ["BENCH_AUDIT"])])
server.include(
    Proxy(os.environ["BENCH_UPSTREAM"]),
    prefix="up",
    visible=lambda ctx: ctx.principal is None,
    tools={
        "add": {
            "name": "increment",
            "description": "Add one.",
            "arguments": {"a": {"name": "number"}, "b": {"value": 1}},
            "visible": lambda ctx: ctx.principal is None,
        },
        "ask": {"enabled": False},
    },
)
