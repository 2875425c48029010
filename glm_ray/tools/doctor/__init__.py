"""`glm-ray doctor`: checks a host before a long load. No Ray."""
