"""From logits to tokens: logits processors, structured output and the sampler."""
