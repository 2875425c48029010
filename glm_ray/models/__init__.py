"""The models. decoder.py is the stack that all families share, and each family's file says what goes into it."""
