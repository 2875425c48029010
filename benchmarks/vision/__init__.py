"""Checks and times GLM-5.3-Flash's vision tower. Start at __main__.py."""
