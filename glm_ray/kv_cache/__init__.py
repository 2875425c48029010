"""The KV cache. `manager.py` decides what lies where, on rank 0, and `tensors.py` has each rank's GPU memory."""
