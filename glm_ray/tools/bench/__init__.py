"""A client for glm-ray, vLLM and SGLang that checks what it measures against their counters. No Ray, no torch."""
