"""GLM-5.3-Flash's vision tower. Start at tower.py."""
