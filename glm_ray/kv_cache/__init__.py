"""The KV cache: its pages, its state checkpoints, and the tensors behind them."""
