"""The `glm-ray` command."""
