"""The collectives between a replica's ranks."""
