"""A Serve application that is not glm-ray: it answers with its process id."""

import asyncio
import os

from ray import serve

NEIGHBOUR = {"name": "neighbour", "route_prefix": "/neighbour", "import_path": f"{__name__}:application"}
NEIGHBOUR_WITH_TWO_GPUS = NEIGHBOUR | {"deployments": [{"name": "Neighbour", "placement_group_bundles": [{"GPU": 2}]}]}


@serve.deployment(ray_actor_options={"num_cpus": 0}, logging_config={"enable_access_log": False})
class Neighbour:
    async def __call__(self, request):
        await asyncio.sleep(0.2)  # so that a request is under way at almost any moment
        return os.getpid()


application = Neighbour.bind()
