"""For tests that bound a time. With all the suite's modules loaded, a garbage collection can outlast the work."""

import gc
import time
from contextlib import contextmanager


@contextmanager
def without_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_quicker(work, max_s):
    """In processor time. A busy host only adds to it, so one run of three within the bound is enough."""
    times = []
    for _ in range(3):
        times.append(processor_seconds(work))
        if times[-1] < max_s:
            break
    assert min(times) < max_s


@without_collections()
def processor_seconds(work):
    started_s = time.process_time()
    work()
    return time.process_time() - started_s
