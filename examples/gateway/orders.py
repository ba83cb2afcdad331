"""A server with no users or rules of its own, for gateway.yaml to put in order."""

from duplex_mcp import Server, ToolError

server = Server("orders")
orders = {1: ("acme", "open"), 2: ("acme", "shipped"), 3: ("globex", "open")}


@server.tool
def query(tenant: str, status: str) -> list[int]:
    """The numbers of a tenant's orders."""
    return [number for number, order in orders.items() if order == (tenant, status)]


@server.tool
def cancel(number: int) -> str:
    """Cancel an order."""
    if orders.pop(number, None) is None:
        raise ToolError(f"There is no order {number}")
    return f"Cancelled order {number}"


@server.tool
def debug_dump() -> str:
    """Every tenant's orders."""
    return repr(orders)


if __name__ == "__main__":
    server.run()
