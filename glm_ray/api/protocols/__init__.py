"""Each protocol's request, mapped onto a Generation, and its reply."""
