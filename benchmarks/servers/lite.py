"""`litestar-mcp`."""

from litestar_mcp import MCP, MCPConfig, MCPInputRequiredResult, get_mcp_request_context
from workload import Addend, add, form_request, searches

server = MCP("bench", config=MCPConfig(list_page_size=1000))  # one page, as with the others
INPUT_REQUIRED = MCPInputRequiredResult(input_requests={"addend": form_request()})

for tool in (add, *searches()):
    server.tool()(tool)


@server.tool()
async def ask(a: int) -> int | MCPInputRequiredResult:
    if not (responses := get_mcp_request_context().input_responses):
        return INPUT_REQUIRED
    return a + Addend.model_validate(responses["addend"]["content"]).b


def create_app():
    return server.app


if __name__ == "__main__":
    server.run("stdio")
