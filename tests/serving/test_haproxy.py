"""The shipped HAProxy settings. Its ports can't be kept to loopback, so it runs where there is no other interface."""

import pytest
import yaml

from tests.support.client import wait_until
from tests.support.commands import finish, invoke, start
from tests.support.deployment import small
from tests.support.served_comparison import compare_over_http
from tests.support.server import ROOT, Server, is_alive, passed_in_a_network_of_its_own, serve_config


@pytest.mark.full
def test_it_serves_counts_and_frees_and_a_rollout_warns(checkpoint, tmp_path, request):
    if passed_in_a_network_of_its_own(request):
        return

    options = yaml.safe_load((ROOT / "configs/glm-4.6-fp8-haproxy.yaml").read_text())["controller_options"]
    args = small(checkpoint(), mode="colocated")
    config = serve_config(args, [{"name": "Ingress", "num_replicas": 2}], "glm_ray.app:build")
    with Server(tmp_path, config | {"controller_options": options}) as server:
        wait_until(lambda: server.log.count("API keys are") == 2, "both ingresses", 60)
        started = server.processes()
        assert "haproxy" in {process.name() for process in started}
        compare_over_http(server, checkpoint())
        burst = invoke("bench", "burst", server.url, "--requests", 200, "--output-tokens", 4, "-o", tmp_path / "a.json")
        assert burst.exit_code == 0, burst.output

        with server.stream([1, 2], 400) as response:
            next(response.iter_lines())
        wait_until(lambda: server.counter("cancelled_requests"), "the cancel")
        server.wait_idle()

        (path := tmp_path / "rollout.yaml").write_text(yaml.safe_dump(config))
        said = finish(start("rollout", path, "--dry-run", "--restart", env=server.ray_environment()), 0)
        assert "may get a 404" in said and "no request is dropped" not in said
    wait_until(lambda: not any(is_alive(process.pid) for process in started), "all to end")
