"""What `LLM` is made of. No Ray."""
