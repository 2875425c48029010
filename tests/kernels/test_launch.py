from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import triton

from glm_ray.kernels.runtime.launch import on_compilation, report_compilation


def test_a_thread_hears_only_of_its_own_compilations(monkeypatch):
    """A rank tells of them through its step thread's sockets, which are closed when that thread ends."""
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", None)
    heard = {"first": [], "second": []}

    def compile_both(name):
        report_compilation(f"{name} in CUDA")
        triton.knobs.runtime.jit_cache_hook(fn=SimpleNamespace(name=f"{name} in Triton"))

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads = {"first": first, "second": second}
        for name, thread in threads.items():
            thread.submit(on_compilation, heard[name].append).result()
        for name, thread in threads.items():
            thread.submit(compile_both, name).result()
    compile_both("later")
    assert heard == {name: [f"{name} in CUDA", f"{name} in Triton"] for name in threads}
