"""Where Serve listens, and whether every node that may run an ingress has the API keys that this calls for."""

import os
import socket
from typing import Any

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.exceptions import RayTaskError
from ray.serve._private import replica as serve_replica
from ray.serve.config import HTTPOptions, ProxyLocation
from ray.serve.context import _get_global_client
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from glm_ray.api.http.key_survey import NodeKeys, require_keys_if_found
from glm_ray.api.http.keys import ApiKeys, is_loopback
from glm_ray.config.settings import Settings

_PLACEMENT_OPTIONS = ("resources", "label_selector", "accelerator_type")


def http_host() -> str | None:
    """Where Serve listens, or None if it has no HTTP. A running Serve ignores a config's `http_options`.

    HAProxy, and the ports that ingresses open for it, use the same host.
    """
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return HTTPOptions().host
    if ray.get(client._controller.get_proxy_location.remote()) == ProxyLocation.Disabled:
        return None
    return client.http_config.host


def keep_grpc_port_local() -> None:
    """On a cluster that lives on loopback, has this Serve replica's gRPC port listen there too.

    Serve opens that port on all interfaces once the replica's constructor has returned, and has no option for it.
    """
    if is_loopback(host := ray.util.get_node_ip_address()):
        address = build_address(host, 0)
        serve_replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


@ray.remote(num_cpus=0)
def _keys_on_node(settings: Settings, host: str | None) -> NodeKeys:
    return NodeKeys(socket.gethostname(), ApiKeys(settings, host).are_set)


def is_placed(ingress_options: dict[str, Any]) -> bool:
    """Whether its `ray_actor_options` may keep an ingress off some nodes."""
    return any(ingress_options.get(option) for option in _PLACEMENT_OPTIONS)


def check_keys(settings: Settings, deployments: dict[str, dict[str, Any]], host: str | None) -> Settings:
    """Looks for keys as an ingress would, since Serve starts loading the pools without waiting for one.

    Returns the settings with an absolute `api_key_file`, and with `require_api_key: true` if keys were found, so that
    no later node serves without them. `deployments` are the config's, and `host` is where Serve listens for HTTP.
    """
    if settings.api_key_file:
        path = os.path.abspath(os.path.expanduser(settings.api_key_file))
        settings = settings.model_copy(update={"api_key_file": path})
    ingress_options = deployments.get("Ingress", {}).get("ray_actor_options") or {}
    if is_placed(ingress_options):
        node_ids = [ray.get_runtime_context().get_node_id()]  # only Ray's scheduler knows which others it may get
    else:
        node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    probes = [
        _keys_on_node.options(
            runtime_env=ingress_options.get("runtime_env"),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=True),
        ).remote(settings, host)
        for node_id in node_ids
    ]
    try:
        return require_keys_if_found(settings, ray.get(probes))
    except RayTaskError as error:
        raise error.cause from None
