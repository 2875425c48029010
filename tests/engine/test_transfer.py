import time

import pytest
import torch

from glm_ray.engine.cache import PagedCache
from glm_ray.engine.pages import PagePool
from glm_ray.engine.transfer import PagePort, merged_runs
from glm_ray.messages import Pull
from glm_ray.models.interface import PagedRows
from tests.support.server import wait_until


@pytest.fixture
def ports(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    source = PagePort(torch.randint(1, 255, (12, 4096), dtype=torch.uint8), "layout")
    return source, PagePort(torch.zeros(9, 4096, dtype=torch.uint8), "layout")


def test_scattered_pages_land_where_they_should_and_nowhere_else(ports):
    source, target = ports
    remote, local = [3, 4, 5, 11, 0], [1, 2, 7, 8, 4]
    for _ in range(2):  # the second time, after the peer was forgotten
        target.memory.zero_()
        handle = target.start_read(Pull("a", source.source, remote, local))
        wait_until(lambda handle=handle: target.is_done(handle), "the read")
        assert torch.equal(target.memory[local], source.memory[remote])
        assert not target.memory[[0, 3, 5, 6]].any()
        target.forget(source.source.agent_name)


def test_another_layout_is_refused(ports):
    source, target = ports
    source.source.layout = "another"
    with pytest.raises(ValueError, match="differ in model"):
        target.start_read(Pull("a", source.source, [0], [0]))


def test_an_idle_agent_leaves_the_processor_alone(ports):
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.3


def test_descriptors_at_78_layers_and_128k_tokens():
    declared = [PagedRows(str(layer), (2, 2, 128), torch.bfloat16) for layer in range(78)]
    cache = PagedCache(declared, 4096, 64, torch.device("meta"))
    assert cache.memory.is_contiguous() and cache.memory.shape[1] == 78 * 64 * 2 * 2 * 128 * 2

    pool = PagePool(4096)
    pool.release(pool.take([], 3000))
    pages = pool.take([], 128 * 1024 // 64)
    assert merged_runs(pages, pages)[2].tolist() == [2048]
    assert len(merged_runs(pages, list(range(0, 4096, 2)))[2]) == 2048  # at worst one a page, not one a layer
