"""How a rollout counts GPUs: a real cluster that claims six, of which shards that never load hold four."""

import json

import pytest
import yaml

from tests.support.commands import finish, start
from tests.support.server import Server, serve_config, wait_until, with_a_card


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("server")
    environment = with_a_card(scratch) | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 6}', "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5"}
    (scratch / "faults/report-placement").touch()
    server = Server(scratch, serve_config({"model": str(checkpoint().folder), "tensor_parallel_size": 2}), environment)
    try:
        wait_until(lambda: len(list(server.faults.glob("placed-*"))) == 4, "four shards", 180)
        yield server
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("application", "args", "status", "said"),
    [
        ({}, {"mode": "colocated", "power_limit_ceiling_watts": 700}, 0, "There is room for both"),
        ({}, {}, 0, "THERE WILL BE A GAP"),
        ({}, {"power_limit_ceiling_watts": 600}, 1, "700 W, above power_limit_ceiling_watts (600)"),
        ({}, {"max_total_tokens": 2**26}, 1, "The memory plan is"),
        ({"name": "other", "route_prefix": "/other"}, {}, 1, "has 2. That leaves out the GPUs of its neighbours"),
        ({"name": "other"}, {"mode": "colocated"}, 1, "The route / belongs to the application glm-ray"),
    ],
)
def test_a_dry_run_says_what_would_happen(server, checkpoint, tmp_path, application, args, status, said):
    args = {"model": str(checkpoint().folder), "tensor_parallel_size": 2} | args
    config = serve_config(args, import_path="glm_ray.app:build")
    config["applications"][0] |= application | {"runtime_env": {"env_vars": {"HF_TOKEN": "a secret"}}}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    process = start("rollout", path, "--dry-run", "-o", tmp_path / "record.json", env=server.ray_environment())
    assert said in finish(process, status)
    candidate = json.loads((tmp_path / "record.json").read_text())["candidate"]
    assert candidate["runtime_env"] == {"env_vars": ["HF_TOKEN"]}
