"""CUDA kernels for H100 and H200. Each stands in for a Triton kernel, at the shapes that its `suits` accepts."""
