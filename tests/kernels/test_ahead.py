import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import triton

from glm_ray.kernels.runtime import ahead, devices, nvrtc
from glm_ray.kernels.runtime.launch import Launcher

GPU, META = torch.device("cuda", 77), torch.device("meta")


@pytest.fixture(autouse=True)
def a_hopper_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, minor=0))
    monkeypatch.setattr(triton.runtime.driver, "_active", MagicMock())


def test_variants_compile_once_each_beside_each_other_and_beside_the_block():
    all_under_way, done = threading.Barrier(3, timeout=30), []

    def profile_run():
        for name in "abab":
            ahead.request(name, lambda gpu, name=name: done.append((all_under_way.wait() >= 0, name, gpu)))

    with ahead.compiling_ahead(GPU, 2, profile_run):
        all_under_way.wait()
    assert sorted(done) == [(True, "a", GPU), (True, "b", GPU)]


def test_only_the_profile_run_takes_meta_tensors_for_the_gpu(monkeypatch):
    triton_kernel, compiled = MagicMock(fn=print), []
    monkeypatch.setattr(nvrtc, "cached_kernel", lambda *variant: compiled.append(variant))

    def launch_both():
        tensors = (torch.empty(16, device=META),)
        Launcher(triton_kernel)((1, 1), tensors, (7,))
        nvrtc.Kernel("pack")((1, 1), 0, tensors, (), THREADS=64)

    with ahead.compiling_ahead(GPU, 1, launch_both):
        launch_both()
        assert not devices.architecture(META).uses_pdl
    [call] = triton_kernel.run.call_args_list
    assert call.args[1:] == (7,) and call.kwargs["warmup"] and call.kwargs["launch_pdl"]
    assert compiled == [("pack", {"THREADS": 64}, "sm_90a")] and not triton_kernel.__getitem__.called


def test_a_variant_keeps_no_launcher_from_a_thread_that_compiles():
    """It could be another kernel's."""
    triton_kernel, variant = MagicMock(fn=print), MagicMock()
    triton_kernel.run.return_value = variant
    with ahead.compiling_ahead(GPU, 1, lambda: Launcher(triton_kernel)((1, 1), (torch.empty(16, device=META),), ())):
        pass
    triton.runtime.driver.active.launcher_cls.assert_called_once_with(variant.src, variant.metadata)
    assert variant.mock_calls == []


def test_a_failure_is_logged_and_stops_nothing_else(caplog, monkeypatch):
    done = []
    monkeypatch.setattr(ahead.logger, "propagate", True)
    with ahead.compiling_ahead(GPU, 1, lambda: (ahead.request(0, lambda _: 1 / 0), ahead.request(1, done.append))):
        pass
    assert done == [GPU] and "ZeroDivisionError" in caplog.text


def test_a_failed_load_does_not_wait_for_the_compiler():
    started, released, ended = (threading.Event() for _ in range(3))

    def slow(_):
        started.set()
        released.wait(30)
        ended.set()

    with pytest.raises(KeyError), ahead.compiling_ahead(GPU, 1, lambda: ahead.request(0, slow)):
        raise KeyError(started.wait(30))
    assert started.is_set() and not ended.is_set()
    released.set()
