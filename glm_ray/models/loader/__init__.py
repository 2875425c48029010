"""Finds, downloads and loads a checkpoint's tensors."""
