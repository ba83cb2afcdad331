"""`litestar-mcp`."""

import logging

from litestar import post
from litestar_mcp import MCP, MCPConfig, MCPInputRequiredResult, get_mcp_request_context
from workload import Addend, add, form_request, searches

INPUT_REQUIRED = MCPInputRequiredResult(input_requests={"addend": form_request()})


@post("/ask", mcp_tool="ask")  # server.tool() would turn an input request into text
async def ask(a: int) -> int | MCPInputRequiredResult:
    if not (responses := get_mcp_request_context().input_responses):
        return INPUT_REQUIRED
    return a + Addend.model_validate(responses["addend"]["content"]).b


server = MCP("bench", config=MCPConfig(list_page_size=1000), route_handlers=[ask])  # one page, as with the others

for tool in (add, *searches()):
    server.tool()(tool)


def create_app():
    return server.app


if __name__ == "__main__":
    logging.disable(logging.INFO)  # its bridge logs every request
    server.run("stdio")
