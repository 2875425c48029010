"""Chooses, compiles and launches kernels."""
