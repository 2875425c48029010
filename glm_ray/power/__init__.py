"""Reads the GPUs' power, and keeps a replica within its allowance. No torch."""
