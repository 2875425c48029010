"""Times glm-ray, and vLLM beside it, on one GPU. `python -m benchmarks` is the command.

vLLM may have its own interpreter, so only `ours.py` imports glm-ray.
"""
