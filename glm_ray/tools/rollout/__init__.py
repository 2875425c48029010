"""`glm-ray rollout`: changes one Serve application, behind gates, and nothing else."""
