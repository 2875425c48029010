import ctypes
import subprocess
import sys
import time
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import torch
from cuda.bindings import driver

from glm_ray.errors import DeploymentError
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.kv_transfer import Lease, PageSource, Pull, Strip
from glm_ray.kv_cache.tensors import KVCacheTensors
from glm_ray.kv_transfer import cuda_ipc, nixl_transport
from glm_ray.kv_transfer.nixl_transport import PageReader, PageServer
from glm_ray.kv_transfer.routes import Routes
from glm_ray.models.interface import PagedCacheSpec, RecurrentStateSpec
from tests.support.server import ROOT, wait_until
from tests.support.timing import assert_quicker

HOST = "127.0.0.1"


def cache(num_pages, page_bytes, device="cpu"):
    declared = [
        PagedCacheSpec("kv", (page_bytes // 16,), torch.uint8),
        RecurrentStateSpec("state", (256,), torch.uint8),
    ]
    made = KVCacheTensors(declared, Limits(16, num_pages - 1, 16, 16, 3), torch.device(device))
    made.regions[0].memory.zero_(), made.states.zero_()
    return made


@pytest.fixture
def ports(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    source = cache(12, 4096)
    source.regions[0].memory.random_(1, 255), source.states.random_(1, 255)
    return PageServer(source, "layout", HOST), PageReader(cache(9, 4096), "layout", HOST)


def test_scattered_pages_land_where_they_should_and_nowhere_else(ports):
    source, target = ports
    remote, local = [3, 4, 5, 11, 0], [1, 2, 7, 8, 4]
    for _ in range(2):  # the second time, after the peer was forgotten
        target.cache.regions[0].memory.zero_()
        handle = target.start_read(Pull("a", source.source, remote, local))
        wait_until(lambda handle=handle: target.is_done(handle), "the read")
        assert torch.equal(target.cache.regions[0].memory[local], source.cache.regions[0].memory[remote])
        assert not target.cache.regions[0].memory[[0, 3, 5, 6]].any()
        target.forget(source.source.agent_name)


def test_a_strip_of_state_moves_from_slot_to_slot_and_nothing_else_does(ports):
    source, target = ports
    finish(target, target.start_read(Pull("a", source.source, [2], [1], Strip(1, 128, 1, 0, 128))))
    assert torch.equal(target.cache.states[1, :128], source.cache.states[2, 128:])
    assert target.cache.states.count_nonzero() == 128 and not target.cache.regions[0].memory.any()


def finish(reader, handle):
    while not reader.is_done(handle):
        pass


def test_a_lease_is_read_as_it_stands_with_or_without_the_pages_of_its_holder(ports):
    source, target = ports
    for number, cell in ((7, 0), (0, 0), (2**40, 5)):
        source.leases[2] = number
        finish(target, target.start_lease_read(Lease(source.source, 2, 7), cell))
        assert target.lease_cells[cell] == number
        finish(target, target.start_read(Pull("a", source.source, [1], [1])))


def test_a_peer_on_this_host_is_mapped_once_and_until_it_is_forgotten(ports, monkeypatch):
    source, target = ports
    held = []
    monkeypatch.setattr(cuda_ipc, "hold", lambda handle: held.append(handle) or handle)
    monkeypatch.setattr(cuda_ipc, "release", held.remove)
    source.source.ipc_handles = [b"pages", b"states"]
    for host, expected in ((HOST, [b"pages", b"states"]), ("another host", [])):
        source.source.host = host
        for _ in range(2):
            finish(target, target.start_read(Pull("a", source.source, [1], [1])))
        assert held == expected
        target.forget(source.source.agent_name)
        assert held == []


def test_a_handle_reaches_the_driver_as_it_left_it(monkeypatch):
    """With the bindings' real types, and stand-ins for the calls that need a GPU."""
    exported, content, opened = driver.CUipcMemHandle(), bytes([0, *range(193, 256)]), []
    ctypes.memmove(exported.getPtr(), content, len(content))

    def open_handle(handle, flags):
        opened.append(ctypes.string_at(handle.getPtr(), len(content)))
        return driver.CUresult.CUDA_SUCCESS, "mapping"

    monkeypatch.setattr(driver, "cuMemGetAddressRange", lambda _: (driver.CUresult.CUDA_SUCCESS, 4096, 8))
    monkeypatch.setattr(driver, "cuIpcGetMemHandle", {4096: (driver.CUresult.CUDA_SUCCESS, exported)}.get)
    monkeypatch.setattr(driver, "cuIpcOpenMemHandle", open_handle)
    assert cuda_ipc.hold(cuda_ipc.export(torch.ones(1))) == "mapping" and opened == [content]


def test_a_reader_has_no_progress_thread(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    make, has_thread = nixl_transport.nixl.nixlAgent, []

    def recording(name, config):
        has_thread.append(config.useProgThread)
        return make(name, config)

    monkeypatch.setattr(nixl_transport.nixl, "nixlAgent", recording)
    PageReader(cache(2, 4096), "layout", HOST)
    PageServer(cache(2, 4096), "layout", HOST)
    assert has_thread == [False, True]


def test_ucx_gets_the_interface_of_the_nodes_address_and_every_rdma_device(monkeypatch, tmp_path):
    interfaces = {"lo": "127.0.0.1", "public": "192.0.2.1", "private:1": "198.51.100.1", "six": "fd00::1%six"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(nixl_transport, "_RDMA_DEVICES", tmp_path)
    assert nixl_transport.network_devices("fd00::1") == ["six"]
    (tmp_path / "mlx5_0").mkdir()
    assert nixl_transport.network_devices("198.51.100.1") == ["private", "mlx5_0"]
    with pytest.raises(DeploymentError, match=r"203\.0\.113\.1.*UCX_NET_DEVICES"):
        nixl_transport.network_devices("203.0.113.1")


LISTENING = """
import psutil
from tests.kv_transfer.test_nixl_transport import HOST, PageServer, cache
server = PageServer(cache(2, 4096), "layout", HOST)
print("listens on", *{link.laddr.ip for link in psutil.Process().net_connections() if link.status == "LISTEN"})
"""


def test_by_default_nixl_listens_on_the_nodes_address_alone(monkeypatch):
    """UCX reads its environment once, so this takes a new process."""
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    output = subprocess.check_output([sys.executable, "-c", LISTENING], cwd=ROOT, text=True)
    assert f"listens on {HOST}\n" in output and "WARN" not in output


def test_another_format_is_refused_though_no_route_can_be_found(ports):
    source, target = ports
    other = msgspec.structs.replace(source.source, kv_format_id="another", sections=[])
    [(_, pull)] = Routes([other], [source.source], ["connector"]).of_pages("a", [0], [0], Lease(other, 0, 1))
    with pytest.raises(ValueError, match="differ in model"):
        target.start_read(pull)


def test_an_idle_agent_leaves_the_processor_alone(ports):
    assert_quicker(lambda: time.sleep(1), 0.3)


LARGE_POOL = """
import sys, msgspec, torch
from tests.kv_transfer.test_nixl_transport import HOST, PageServer, cache
port = PageServer(cache(4096, 6 << 20, "cuda"), "layout", HOST)
port.leases[1] = 7
port.cache.regions[0].memory.fill_(1), port.cache.states.fill_(1)
torch.cuda.synchronize()
print("source", msgspec.json.encode(port.source).decode(), flush=True)
sys.stdin.read()
"""


@pytest.mark.gpu
def test_on_a_gpu_pages_move_directly_and_a_dead_peers_pool_is_freed(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LARGE_POOL], cwd=ROOT, **pipes) as peer:
        target = PageReader(cache(256, 6 << 20, "cuda"), "layout", HOST)
        torch.cuda.synchronize()
        line = next(line for line in peer.stdout if line.startswith("source "))
        source = msgspec.json.decode(line.removeprefix("source "), type=PageSource)

        def least_seconds(start):
            times_s = []
            for _ in range(5):
                started_s = time.perf_counter()
                finish(target, start())
                times_s.append(time.perf_counter() - started_s)
            return min(times_s)

        def read_seconds(pages, peer=source):
            target.forget(peer.agent_name)  # UCX keeps its very first mapping, and no later one
            return least_seconds(lambda: target.start_read(Pull("a", peer, pages, pages)))

        whole_s = read_seconds(list(range(256)))  # a 16K prompt of GLM-4.6 at TP4
        unheld_s, held_s = read_seconds([0], msgspec.structs.replace(source, ipc_handles=[])), read_seconds([0])
        lease_s = least_seconds(lambda: target.start_lease_read(Lease(source, 1, 7), 0))
        print(f"ms: 1.5 GiB {whole_s * 1e3:.2f}, a page {held_s * 1e3:.2f} (unheld {unheld_s * 1e3:.2f})", end="")
        print(f", a lease {lease_s * 1e3:.3f}")
        assert whole_s < 0.5 and held_s < unheld_s / 2 and lease_s < 0.002
        finish(target, target.start_read(Pull("a", source, [0], [1], Strip(1, 0, 1, 0, 256))))
        assert target.cache.regions[0].memory.all() and target.cache.states[1].all() and target.lease_cells[0] == 7
        free_bytes = torch.cuda.mem_get_info()[0]
        peer.kill()
    target.forget(source.agent_name)
    wait_until(lambda: torch.cuda.mem_get_info()[0] > free_bytes + 20 * 2**30, "the peer's 24 GiB", 10)
