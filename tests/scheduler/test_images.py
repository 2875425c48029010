"""When images are asked for and encoded, on a model that is a hash of every token and embedding."""

import asyncio
from collections import defaultdict

import pytest
from msgspec.structs import replace

from glm_ray.admission import ledger
from glm_ray.api.stream import TokenStream
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.images import Pixels, PromptImage, WantPixels
from glm_ray.ipc.requests import Request
from glm_ray.replica.engine import Engine
from glm_ray.scheduler.scheduler import Scheduler
from tests.support.simulated_ranks import (
    PAGE,
    VISION,
    Device,
    always_drafting,
    expected_output,
    image_scheduler,
    with_drafts,
)
from tests.support.simulation import Cluster

PLACEHOLDER = 49


def prompt(request_id, *parts, max_tokens=3, **fields):
    """A part is a number of text tokens, or an image: a letter, as many times as it has tokens."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, str):
            images.append(PromptImage(len(tokens), 1, len(part), part.encode()))
        tokens += [PLACEHOLDER] * len(part) if isinstance(part, str) else [7] * part
    return Request(request_id, tokens, max_tokens, images=images, **fields)


class Replica:
    def __init__(self, chunk_tokens=10, drafts=0):
        limits = with_drafts(Limits(PAGE, 200, 400, chunk_tokens, 8), drafts)
        self.device, self.asked, self.outputs = Device(limits), [], defaultdict(list)
        scheduler = Scheduler(limits, always_drafting(drafts), images=image_scheduler(limits))
        self.engine = Engine(scheduler, self.device.launch)

    def step(self, answers=True):
        for token in self.engine.step() or ():
            self.outputs[token.request_id].append(token)
        while answers and self.engine.wanted_pixels:
            wanted = self.engine.wanted_pixels.pop(0)
            self.asked.append(wanted.digest)
            self.engine.supply(Pixels(wanted.request_id, wanted.digest, canvas=wanted.digest))

    def finish(self, *requests):
        """Returns each one's cached tokens."""
        for _ in range(500):
            self.step()
        for request in requests:
            assert [token.token_id for token in self.outputs[request.id]] == expected_output(request)
        return [self.outputs[request.id][0].cached_tokens for request in requests]

    def run(self, *requests):
        for request in requests:
            self.engine.add(request)
        return self.finish(*requests)


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("start", range(PAGE, 3 * PAGE + 1))
def test_another_image_of_the_same_size_gets_no_hit_past_its_start(start, drafts):
    replica = Replica(drafts=drafts)
    replica.run(prompt("first", start, "aaaaaa", 9))
    # A draft layer's last position in a page has seen the token after it.
    assert replica.run(prompt("other", start, "bbbbbb", 9)) == [(start - bool(drafts)) // PAGE * PAGE]
    assert replica.run(prompt("again", start, "aaaaaa", 9)) == [(start + 14) // PAGE * PAGE]


def test_an_image_in_the_cached_prefix_is_not_even_asked_for():
    replica = Replica()
    history = [2, "aaaaaa", 2, "bbbbbb", 2, "cccccc", 2, "dddddd", 5]
    replica.run(prompt("first", *history))
    replica.run(prompt("second", *history, "eee", 2))
    assert replica.asked == [b"aaaaaa", b"bbbbbb", b"cccccc", b"dddddd", b"eee"]


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize(("has_room", "times_asked"), [(True, 1), (False, 2)])
def test_a_hit_that_ends_inside_an_image_needs_only_its_tail_while_that_has_room(has_room, times_asked, drafts):
    replica = Replica(drafts=drafts)
    replica.run(prompt("first", 4, "aaaaaa", 1, max_tokens=1))
    for letter in "cdef":
        replica.run(prompt(letter, 2, letter * 6, 1))  # these have no tails
    if not has_room:
        replica.run(prompt("both", 1, "gggggg", 1), prompt("at once", 1, "hhhhhh", 1))
    assert replica.run(prompt("second", 4, "aaaaaa", 9)) == [2 * PAGE]
    assert replica.asked.count(b"aaaaaa") == times_asked


def test_a_tail_does_not_stand_for_its_whole_image():
    replica = Replica()
    replica.run(prompt("first", 4, "aaaaaa", 1, max_tokens=1))
    for letter in "cd":
        replica.run(prompt(letter, 2, letter * 6, 1))
    replica.run(prompt("second", 4, "aaaaaa", 9), prompt("elsewhere", 1, "aaaaaa", 1))
    assert replica.asked.count(b"aaaaaa") == 2


@pytest.mark.parametrize("chunk_tokens", [1, 2, 10])
def test_an_image_is_encoded_once_however_many_chunks_and_requests_have_it(chunk_tokens):
    replica = Replica(chunk_tokens)
    replica.run(prompt("one", 1, "aaaaaa", 1, "aaaaaa", 1), prompt("two", 2, "aaaaaa", 1))
    replica.run(prompt("later", 3, "aaaaaa", 1))
    encodes = [encode for step in replica.device.launched for encode in step.encodes]
    assert replica.asked == [b"aaaaaa"]
    assert sum(encode.stop_block - encode.first_block for encode in encodes) == VISION.depth


def test_api_keys_share_no_embeddings():
    replica = Replica()
    replica.run(prompt("one", 1, "aaa", 1, cache_salt=b"1"), prompt("two", 1, "aaa", 1, cache_salt=b"2"))
    assert replica.asked == [b"aaa", b"aaa"]


def test_encoding_takes_its_part_of_a_step_and_streams_go_on():
    replica = Replica(chunk_tokens=9)
    replica.engine.add(stream := prompt("stream", 1, max_tokens=50))
    replica.step()
    replica.run(prompt("images", 1, "aaaaaa", 1, "bbbbbb", 1, "cc", 1))
    encoding = [step for step in replica.device.launched if step.encodes]
    assert any(step.encodes[-1].stop_block < VISION.depth for step in encoding)
    assert all(step.num_fed_back == 1 and len(step.token_ids) + step.encoder_tokens <= 9 for step in encoding)
    replica.finish(stream)


def test_if_the_request_that_was_asked_for_pixels_ends_another_is_asked():
    replica = Replica()
    replica.engine.add(prompt("cancelled", 1, "aaa", 1))
    replica.engine.add(waiting := prompt("waiting", 2, "aaa", 1))
    replica.step(answers=False)
    assert replica.engine.wanted_pixels == [WantPixels("cancelled", b"aaa")]
    replica.engine.wanted_pixels.clear()
    replica.engine.abort("cancelled")
    assert replica.engine.wanted_pixels == [WantPixels("waiting", b"aaa")]
    replica.finish(waiting)


def test_a_prompt_whose_pixels_are_late_holds_up_no_other():
    replica = Replica(chunk_tokens=30)
    replica.engine.add(slow := prompt("slow", 1, "aaaaaa", 1, "bbbbbb", 1))
    replica.step(answers=False)
    [late] = [replica.engine.wanted_pixels.pop() for _ in list(replica.engine.wanted_pixels)]
    replica.run(prompt("text", 20), prompt("screenshot", 2, "cccccc", 1))
    replica.engine.wanted_pixels.append(late)
    replica.finish(slow)


def test_images_need_no_token_before_or_between_them():
    Replica().run(prompt("bare", "aaaaaa", "bbbbbb", "cc", "dd", 1))


def test_an_image_that_would_wait_for_ever_is_refused():
    with pytest.raises(ValueError, match="more tokens than this replica's limit, 6"):
        Replica().engine.add(prompt("bad", 1, "aaaaaaa", 1))


def test_a_replica_without_the_tower_refuses_a_prompt_with_images():
    limits = Limits(PAGE, 20, 40, 10, 2)
    with pytest.raises(ValueError, match="no vision tower"):
        Engine(Scheduler(limits), Device(limits).launch).add(prompt("bad", 1, "a", 1))


def test_routing_tells_images_apart_from_where_they_start():
    one, other = (TokenStream(prompt("r", 40, letter * 6, 90)).reservation.prefixes for letter in "ab")
    assert [length for length, checksum in one if (length, checksum) in other] == [16, 32]
    assert len(one) == 6


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("host_pages", [0, 200])
def test_a_request_preempted_in_a_decode_pool_resumes_from_the_host_or_goes_through_prefill(
    monkeypatch, hybrid, host_pages
):
    monkeypatch.setattr(ledger, "RESERVED_OUTPUT_TOKENS", 2)
    monkeypatch.setattr("glm_ray.api.client._DELAYS_AFTER_FAILURE_S", ())  # so that any failure would be its last
    requests = [replace(prompt(letter, 1, letter * 6, 1), max_tokens=36) for letter in "abc"]

    async def run():
        cluster = Cluster(seed=1, num_pages=11, hybrid=hybrid, host_pages=host_pages)
        cluster.messages_per_tick = [100]
        for copier in (copier for copiers in cluster.copiers.values() for copier in copiers):
            copier.pinned_pages = host_pages
        tasks = [asyncio.create_task(cluster.generate(request)) for request in requests]
        await cluster.finish(tasks)
        return cluster, [task.result() for task in tasks]

    cluster, results = asyncio.run(run())
    assert [([token.token_id for token in tokens], error) for tokens, error in results] == [
        (expected_output(request), None) for request in requests
    ]
    assert cluster.schedulers["decode0"].preemptions and bool(cluster.replays) == (not host_pages)
