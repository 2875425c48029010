"""What the `glm-ray` commands other than `serve` do."""
