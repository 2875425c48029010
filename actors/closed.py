"""The application that holds a route while a rollout has a gap. Left free, the route could fall to a neighbour."""

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from glm_ray.actors.exposure import keep_grpc_port_local
from glm_ray.api.http.routes import error_response
from glm_ray.errors import RequestError


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=100_000)
class Closed:
    def __init__(self) -> None:
        keep_grpc_port_local()

    async def __call__(self, request: Request) -> Response:
        if request.url.path.endswith("/health"):
            return Response(b'{"status":"alive"}', media_type="application/json")
        return await error_response(request, RequestError("The model is not ready: it is being replaced.", 503))


application = Closed.bind()  # type: ignore[attr-defined]
