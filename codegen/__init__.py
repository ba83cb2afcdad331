"""From the protocol's JSON schemas to the package `duplex_mcp_types`.

`schema`:  sources (load, patch) -> normalize -> merge -> schema/merged.json
`gen`:     schema/merged.json and the overlay -> protocol (one typed description) -> emit
"""
