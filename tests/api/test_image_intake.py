"""When and where images are decoded, and how a replica gets their pixels."""

import asyncio
import json
import threading

import pytest
from starlette.testclient import TestClient

from glm_ray.api import limits
from glm_ray.api.http.keys import KEYS_VARIABLE, ApiKeys
from glm_ray.api.http.routes import create_app
from glm_ray.api.images import cache, decoding, intake
from glm_ray.config.settings import Settings
from glm_ray.ipc.admission import Capacity
from glm_ray.ipc.images import Pixels, WantPixels
from glm_ray.ipc.requests import Abort, Failed, Submit, Token
from tests.api.helpers import CHAT, HELLO, Call, settle, shown
from tests.support.images import image_part, picture, saved

FIRST, SECOND = (picture(56, 84, seed) for seed in range(2))  # Each is its own canvas.


def asking(*images, **fields):
    return {"messages": [{"role": "user", "content": [image_part(image)]} for image in images]} | fields


def begin(seer, request):
    return Call(seer, CHAT, json.dumps(request).encode())


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


def sent(seer, kind):
    return [message for message in seer.sent if isinstance(message, kind)]


class Decodes:
    """Notes each file that is decoded, and holds up those in `held` until `release`."""

    def __init__(self, monkeypatch):
        self.files, self.threads, self.held, self._released = [], set(), [], threading.Event()
        decode, open_image = decoding.decode, decoding.Image.open

        def noting_decode(data, config):
            self.files.append(data)
            assert data not in self.held or self._released.wait(20)
            return decode(data, config)

        def noting_open(*arguments, **options):
            self.threads.add(threading.current_thread().name.partition("_")[0])
            return open_image(*arguments, **options)

        monkeypatch.setattr(decoding, "decode", noting_decode)
        monkeypatch.setattr(decoding.Image, "open", noting_open)

    def release(self):
        self._released.set()


@pytest.fixture
def decodes(monkeypatch):
    yield (decodes := Decodes(monkeypatch))
    decodes.release()


@pytest.fixture
def silent(seer):
    """Its engine says nothing by itself."""
    seer.script = []
    return seer


def finish(seer, request):
    seer.client.handle("decode", Token(request.id, 0, 1, -0.5, [], "length", 0))


def want(seer, request, index=0):
    seer.client.handle("decode", WantPixels(request.id, request.images[index].digest))


def test_a_file_is_decoded_once_and_only_on_the_images_threads(seer, decodes):
    broken = saved(FIRST)[:-100]
    for images in [(FIRST, FIRST), (FIRST, broken, SECOND), (FIRST, broken, SECOND, FIRST)]:
        shown(seer, CHAT, asking(*images))
    assert seer.http.post("/tokenize", json=asking(SECOND, third := picture(9, 9))).status_code == 200
    assert decodes.files == [saved(FIRST), broken, saved(SECOND), saved(third)] and decodes.threads == {"image"}


def test_keys_and_salts_share_nothing(seer, decodes, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "alice,bob")
    http = TestClient(create_app(seer.model, seer.client, None, ApiKeys(Settings(model="m"))))
    for key, salt in 2 * [("alice", None), ("bob", None), ("bob", "a")]:
        assert http.post(CHAT, json=asking(FIRST, cache_salt=salt), headers={"x-api-key": key}).status_code == 200
    assert len(decodes.files) == 3


def test_a_prompt_that_is_too_long_is_refused_before_anything_is_decoded(seer, decodes):
    seer.client.handle("admission", Capacity(100))
    response = seer.http.post(CHAT, json=asking(FIRST, picture(224, 224), picture(224, 224, seed=1)))
    assert response.json()["error"]["code"] == "context_length_exceeded" and not decodes.files


def test_large_images_wait_for_each_other_and_nothing_else_waits_for_them(seer, decodes, monkeypatch):
    monkeypatch.setattr(intake, "_LARGE_PIXELS", 100**2)
    decodes.held = [saved(picture(101, 100, seed)) for seed in range(6)]

    async def run():
        large = [begin(seer, asking(file)) for file in decodes.held]
        await until(lambda: decodes.files)
        for request in ({"messages": [HELLO]}, {"messages": 2000 * [HELLO]}, asking(FIRST)):
            assert await begin(seer, request).status() == 200
        assert sum(file in decodes.held for file in decodes.files) == 1
        abandoned = next(index for index, file in enumerate(decodes.held) if file not in decodes.files)
        large[abandoned].leave()
        assert await large.pop(abandoned).status() is None
        decodes.release()
        assert [await call.status() for call in large] == 5 * [200] and decodes.held[abandoned] not in decodes.files

    asyncio.run(run())


def test_a_request_keeps_its_room_while_it_keeps_files(silent, monkeypatch):
    size_bytes = len(json.dumps(asking(FIRST)))
    monkeypatch.setattr(limits, "MAX_BYTES_IN_FLIGHT", limits.ROOM_PER_BODY_BYTE * size_bytes)

    async def run():
        for count in (1, 2):
            call = begin(silent, asking(FIRST))
            await until(lambda count=count: len(sent(silent, Submit)) == count)
            assert await begin(silent, asking(FIRST)).status() == 429
            finish(silent, silent.last_request)
            assert await call.status() == 200

    asyncio.run(run())


@pytest.mark.parametrize(("canvases_bytes", "num_decodes"), [(2**20, 2), (0, 5)])
def test_the_current_attempt_gets_its_pixels(silent, decodes, monkeypatch, canvases_bytes, num_decodes):
    monkeypatch.setattr(cache, "_MAX_CANVASES_BYTES", canvases_bytes)

    async def run():
        call = begin(silent, asking(FIRST, SECOND))
        await until(lambda: sent(silent, Submit))
        want(silent, first_try := silent.last_request, 1)
        await until(lambda: sent(silent, Pixels))
        silent.client.handle("decode", Failed(first_try.id, "of a planted fault"))
        await until(lambda: len(sent(silent, Submit)) == 2)
        want(silent, first_try)
        for index in range(2):
            want(silent, replay := silent.last_request, index)
            await until(lambda index=index: len(sent(silent, Pixels)) == 2 + index)
        finish(silent, replay)
        assert await call.status() == 200
        want(silent, replay)
        await settle()
        expected = [(first_try.id, SECOND.tobytes()), (replay.id, FIRST.tobytes()), (replay.id, SECOND.tobytes())]
        assert [(pixels.request_id, pixels.canvas) for pixels in sent(silent, Pixels)] == expected

    asyncio.run(run())
    assert len(decodes.files) == num_decodes and decodes.threads == {"image"}


def test_a_replica_goes_ahead_of_new_images_and_an_ended_attempt_gets_no_answer(silent, decodes, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_CANVASES_BYTES", 0)
    monkeypatch.setattr(intake, "_LARGE_PIXELS", 0)  # so that there is one thread
    decodes.held = [saved(picture(9, 9, seed)) for seed in range(3)]

    async def run():
        calls, requests = [], []
        for image in (FIRST, SECOND):
            calls.append(begin(silent, asking(image)))
            await until(lambda: len(sent(silent, Submit)) == len(calls))
            requests.append(silent.last_request)
        calls += [begin(silent, asking(file)) for file in decodes.held]
        await until(lambda: len(decodes.files) == 3)
        await asyncio.sleep(0.1)
        for request in requests:
            want(silent, request)
        await settle()
        calls[0].leave()
        await until(lambda: sent(silent, Abort))
        await settle()
        decodes.release()
        await until(lambda: len(sent(silent, Submit)) == 5)
        assert decodes.files[3] == saved(SECOND) and len(decodes.files) == 6
        assert [pixels.request_id for pixels in sent(silent, Pixels)] == [requests[1].id]

    asyncio.run(run())


def test_pixels_that_cannot_be_made_end_the_request(silent, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_CANVASES_BYTES", 0)

    def run_out_of_memory(*_):
        raise MemoryError

    async def run():
        call = begin(silent, asking(FIRST))
        await until(lambda: sent(silent, Submit))
        monkeypatch.setattr(decoding, "_on_canvas", run_out_of_memory)
        want(silent, silent.last_request)
        assert await call.status() == 500 and sent(silent, Abort)

    asyncio.run(run())
