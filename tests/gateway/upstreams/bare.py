"""A session-era server on stdio with no SDK, which starts at once and ignores cancellations."""

import json
import os
import sys
import time

TOOLS = ["pid", "count", "crash", "hang", "ask", "stubborn", "roots", "wait", "log"]
FORM = {"type": "object", "properties": {}}
count, abandoned, waiting, asking = 0, [], [], {}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def reply(id, text):
    send(id=id, result={"content": [{"type": "text", "text": str(text)}]})


def ask(id, who):
    asking[f"q{id}"] = id
    send(id=f"q{id}", method="elicitation/create", params={"message": who, "requestedSchema": FORM})


def call(id, name, arguments, meta):
    global count
    while abandoned:
        ask(abandoned.pop(), "a call that was cancelled")
    if name == "crash":
        os._exit(3)
    elif name == "ask":
        ask(id, arguments["who"])
        while waiting and arguments.get("ends_waits"):
            reply(waiting.pop(), "waited")
    elif name == "roots":
        asking[f"q{id}"] = id
        send(id=f"q{id}", method="roots/list")
    elif name == "hang":
        abandoned.append(id)
        if "progressToken" in meta:
            send(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": 0})
    elif name == "wait":
        waiting.append(id)
        send(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": 0})
    elif name == "log":
        send(method="notifications/message", params={"level": "error", "data": "logged"})
        reply(id, "")
    elif name == "stubborn":
        reply(id, os.getpid())
        time.sleep(100)
    else:
        count += name == "count"
        reply(id, count if name == "count" else os.getpid())


for line in sys.stdin:
    match json.loads(line):
        case {"method": "initialize", "id": id}:
            info = {"name": "bare", "version": "1"}
            send(id=id, result={"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info})
        case {"method": "tools/list", "id": id}:
            tools = [{"name": name, "inputSchema": {"type": "object"}, "x-tool": 1} for name in TOOLS]
            send(id=id, result={"tools": [*tools, {"name": "no schema"}]})
        case {"method": "tools/call", "id": id, "params": params}:
            call(id, params["name"], params.get("arguments"), params.get("_meta", {}))
        case {"method": _, "id": id}:
            send(id=id, error={"code": -32601, "message": "Method not found"})
        case {"id": id, "result": {"roots": roots}}:
            reply(asking.pop(id), roots[0]["uri"])
        case {"id": id, **answer}:
            reply(asking.pop(id), answer.get("result", {}).get("action", "refused"))
