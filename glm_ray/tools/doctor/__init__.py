"""`glm-ray doctor`: checks a host before a long load, or a cluster's nodes. No Ray."""
