import asyncio

from glm_ray.api.client import EngineClient
from glm_ray.ipc.admission import Grant
from glm_ray.ipc.requests import Request, Submit


def test_a_granted_prompt_leaves_before_the_reply_begins():
    events = []

    async def run():
        loop = asyncio.get_running_loop()
        client = EngineClient(lambda _, message: loop.call_soon(events.append, type(message)))  # as a flush comes
        client.connect("admission")
        loop.call_soon(client.handle, "admission", Grant("a", {"decode": "decode"}))
        async with client.generate(Request("a", [1], 1)):
            events.append("admitted")
            await asyncio.sleep(0)

    asyncio.run(run())
    assert events.index(Submit) < events.index("admitted")
