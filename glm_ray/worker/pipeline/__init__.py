"""The device's side of a replica of several stages."""
