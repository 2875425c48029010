"""The Ray actors and Serve deployments that host the API, Admission and the replicas."""
