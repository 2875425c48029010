"""Wire protocols over one internal request. No Ray, no torch."""
