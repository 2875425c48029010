"""`python -m glm_ray` is the `glm-ray` command."""

from glm_ray.cli.main import app

if __name__ == "__main__":
    app(prog_name="glm-ray")
