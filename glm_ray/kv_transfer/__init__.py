"""Moves a request's KV cache from a prefill replica to a decode replica."""
