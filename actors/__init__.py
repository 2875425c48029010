"""Thin Ray shells around the API, admission and the engine."""
