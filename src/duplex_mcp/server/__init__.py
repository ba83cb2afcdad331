"""The server: features, dispatch, and the ways in which a call reaches its client. It knows no HTTP."""
