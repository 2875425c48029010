"""The layers that the families are built from."""
