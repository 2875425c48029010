"""Settings, Serve files and model configs. No Ray, no torch."""
