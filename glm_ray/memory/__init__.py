"""The memory plan. No torch."""
