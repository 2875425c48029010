"""The address that a rollout calls, and that `serve run` announces."""

import pytest
from ray.serve.schema import HTTPOptionsSchema

from glm_ray.actors.http_root import http_root


@pytest.mark.parametrize(
    ("options", "root"),
    [
        ({"host": "0.0.0.0"}, "http://127.0.0.2:8000"),
        ({"host": "::1", "port": 9000}, "http://[::1]:9000"),
        ({"host": "::", "ssl_certfile": "cert.pem", "ssl_keyfile": "key.pem"}, "https://127.0.0.2:8000"),
    ],
)
def test_a_proxy_on_every_interface_is_reached_at_the_head(options, root):
    assert http_root(dict(HTTPOptionsSchema(**options)), "127.0.0.2") == root
