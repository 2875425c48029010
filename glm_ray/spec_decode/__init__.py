"""Speculative decoding: drafts from the MTP layer or from a request's own tokens, and which of them are kept."""
