"""The rules of the protocol, with no I/O."""
