"""A replica's life without Ray: its start-up, rank 0's loop, and the executors that run its ranks."""
