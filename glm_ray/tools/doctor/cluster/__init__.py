"""`glm-ray doctor --cluster`: checks a cluster's nodes, and the links between them. `checks.py` has the order."""
