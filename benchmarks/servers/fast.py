"""`fastmcp`."""

from fastmcp import Context, FastMCP
from mcp_types import InputRequiredResult
from workload import QUESTION, STREAMING, Addend, add, form_request, searches

server = FastMCP("bench", dereference_schemas=False)  # the schemas have no references to resolve
INPUT_REQUIRED = InputRequiredResult(input_requests={"addend": form_request()})

for tool in (add, *searches()):
    server.tool(tool)


@server.tool
async def ask(a: int, ctx: Context) -> int | InputRequiredResult:
    if STREAMING:
        return a + (await ctx.elicit(QUESTION, Addend)).data.b
    if not ctx.input_responses:
        return INPUT_REQUIRED
    return a + Addend.model_validate(ctx.input_responses["addend"].content).b


def create_app():
    return server.http_app(json_response=not STREAMING)


if __name__ == "__main__":
    server.run(show_banner=False)
