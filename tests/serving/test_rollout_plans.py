"""How a rollout counts GPUs: a real cluster that claims eight. A neighbour holds two, and idle shards four."""

import json

import pytest
import yaml

from tests.support.commands import finish, start
from tests.support.neighbour import NEIGHBOUR
from tests.support.server import Server, serve_config, wait_until, with_a_gpu


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("server")
    gpus = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 8}', "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    environment = with_a_gpu(scratch) | gpus
    (scratch / "faults/report-placement").touch()
    config = serve_config({"model": str(checkpoint().folder), "tensor_parallel_size": 2})
    holding = {"name": "Neighbour", "ray_actor_options": {"num_cpus": 0, "num_gpus": 2}}
    config["applications"].append(NEIGHBOUR | {"deployments": [holding]})
    server = Server(scratch, config, environment)
    try:
        wait_until(lambda: len(list(server.faults.glob("placed-*"))) == 4, "four shards", 180)
        wait_until(lambda: server.http.get("/neighbour").status_code == 200, "the neighbour", 60)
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
        ({}, {"tensor_parallel_size": 4}, 1, "has 6. That leaves out the GPUs of its neighbours"),
        ({"route_prefix": "/neighbour"}, {}, 1, "The route /neighbour belongs to the application neighbour"),
    ],
)
def test_a_dry_run_says_what_would_happen(server, checkpoint, tmp_path, application, args, status, said):
    args = {"model": str(checkpoint(head_dim=64).folder), "tensor_parallel_size": 2} | args
    config = serve_config(args, import_path="glm_ray.app:build")
    config["applications"][0] |= application | {"runtime_env": {"env_vars": {"HF_TOKEN": "a secret"}}}
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    process = start("rollout", path, "--dry-run", "-o", tmp_path / "record.json", env=server.ray_environment())
    assert said in finish(process, status)
    candidate = json.loads((tmp_path / "record.json").read_text())["candidate"]
    assert candidate["runtime_env"] == {"env_vars": ["HF_TOKEN"]}
