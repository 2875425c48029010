"""Scheduling, running and sampling steps, and moving KV between replicas."""
