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


def assert_quicker(work, most_s):
    """In processor time. A busy host only adds to it, so one run of three within the bound is enough."""
    times = []
    while len(times) < 3 and min(times, default=most_s) >= most_s:
        times.append(processor_seconds(work))
    assert min(times) < most_s


@without_collections()
def processor_seconds(work):
    started_s = time.process_time()
    work()
    return time.process_time() - started_s
