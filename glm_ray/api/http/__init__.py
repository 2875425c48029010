"""The routes, and what lies between a socket and a protocol."""
