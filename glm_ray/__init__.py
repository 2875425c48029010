"""An inference server for GLM mixture-of-experts models, on Ray Serve."""
