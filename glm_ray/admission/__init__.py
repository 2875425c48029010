"""Which request runs where, and when. No Ray, no torch."""
