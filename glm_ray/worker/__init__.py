"""One rank: its model runner, CUDA graphs, profile run and preflight."""
