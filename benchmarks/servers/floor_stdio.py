"""The floor over stdio: asyncio and one pydantic model."""

import asyncio
import json

from pydantic import BaseModel


class Request(BaseModel):
    id: int
    method: str


async def main() -> None:
    request = Request.model_validate_json(input())
    print(json.dumps({"jsonrpc": "2.0", "id": request.id, "result": {"capabilities": {"tools": {}}}}), flush=True)


asyncio.run(main())
