"""What a rollout decides and checks before it changes anything."""
