"""The messages between processes, and the links that carry them."""
