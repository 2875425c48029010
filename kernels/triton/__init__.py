"""The portable GPU kernels, in Triton, with their launchers."""
