import subprocess
import sys
import time

import msgspec
import pytest
import torch

from glm_ray.engine.cache import Cache
from glm_ray.engine.pages import PagePool
from glm_ray.engine.transfer import PagePort, merged_runs
from glm_ray.messages import Limits, PageSource, Pull
from glm_ray.models.interface import PagedRows, SlotState
from tests.support.server import ROOT, wait_until
from tests.support.timing import assert_quicker


def cache(num_pages, page_bytes, device="cpu"):
    declared = [PagedRows("rows", (page_bytes // 16,), torch.uint8), SlotState("state", (256,), torch.uint8)]
    made = Cache(declared, Limits(16, num_pages - 1, 16, 16, 3), torch.device(device))
    made.pages.zero_(), made.states.zero_()
    return made


@pytest.fixture
def ports(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    source = cache(12, 4096)
    source.pages.random_(1, 255), source.states.random_(1, 255)
    return PagePort(source, "layout"), PagePort(cache(9, 4096), "layout")


def test_scattered_pages_land_where_they_should_and_nowhere_else(ports):
    source, target = ports
    remote, local = [3, 4, 5, 11, 0], [1, 2, 7, 8, 4]
    for _ in range(2):  # the second time, after the peer was forgotten
        target.cache.pages.zero_()
        handle = target.start_read(Pull("a", source.source, remote, local))
        wait_until(lambda handle=handle: target.is_done(handle), "the read")
        assert torch.equal(target.cache.pages[local], source.cache.pages[remote])
        assert not target.cache.pages[[0, 3, 5, 6]].any()
        target.forget(source.source.agent_name)


@pytest.mark.parametrize("pages", [[], [2]])
def test_state_moves_from_slot_to_slot_with_pages_or_without(ports, pages):
    source, target = ports
    handle = target.start_read(Pull("a", source.source, pages, pages, slots=(2, 1)))
    wait_until(lambda: target.is_done(handle), "the read")
    assert torch.equal(target.cache.states[1], source.cache.states[2]) and not target.cache.states[[0, 2, 3]].any()
    assert target.cache.pages.any(1).nonzero().flatten().tolist() == pages


def test_another_layout_is_refused(ports):
    source, target = ports
    source.source.layout = "another"
    with pytest.raises(ValueError, match="differ in model"):
        target.start_read(Pull("a", source.source, [0], [0]))


def test_an_idle_agent_leaves_the_processor_alone(ports):
    assert_quicker(lambda: time.sleep(1), 0.3)


def test_descriptors_at_78_layers_and_128k_tokens():
    declared = [PagedRows(str(layer), (2, 2, 128), torch.bfloat16) for layer in range(78)]
    memory = Cache(declared, Limits(64, 4096, 64, 64, 1), torch.device("meta")).pages
    assert memory.is_contiguous() and memory.shape[1] == 78 * 64 * 2 * 2 * 128 * 2

    pool = PagePool(4096)
    pool.release(pool.take([], 3000))
    pages = pool.take([], 128 * 1024 // 64)
    assert merged_runs(pages, pages)[2].tolist() == [2048]
    assert len(merged_runs(pages, list(range(0, 4096, 2)))[2]) == 2048  # at worst one a page, not one a layer


LARGE_POOL = """
import sys, msgspec, torch
from glm_ray.engine.transfer import PagePort
from tests.engine.test_transfer import cache
port = PagePort(cache(4096, 6 << 20, "cuda"), "layout")
port.cache.pages.fill_(1), port.cache.states.fill_(1)
torch.cuda.synchronize()
print("source", msgspec.json.encode(port.source).decode(), flush=True)
sys.stdin.read()
"""


@pytest.mark.gpu
def test_on_a_card_pages_move_directly_and_a_dead_peers_pool_is_freed(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LARGE_POOL], cwd=ROOT, **pipes) as peer:
        target = PagePort(cache(256, 6 << 20, "cuda"), "layout")
        torch.cuda.synchronize()
        line = next(line for line in peer.stdout if line.startswith("source "))
        source = msgspec.json.decode(line.removeprefix("source "), type=PageSource)
        for pages in ([0], [0], list(range(256))):  # the last is a 16K prompt of GLM-4.6 at TP4
            started_s = time.perf_counter()
            handle = target.start_read(Pull("a", source, pages, pages, slots=(0, 1)))
            while not target.is_done(handle):
                pass
        elapsed_s = time.perf_counter() - started_s
        print(f"1.5 GiB moved in {elapsed_s * 1e3:.1f} ms")
        assert elapsed_s < 0.5 and target.cache.pages.all() and target.cache.states[1].all()
        free_bytes = torch.cuda.mem_get_info()[0]
        peer.kill()
    target.forget(source.agent_name)
    wait_until(lambda: torch.cuda.mem_get_info()[0] > free_bytes + 20 * 2**30, "the peer's 24 GiB", 10)
