import gc
import os
from pathlib import Path

# Read when torch is imported. Tests share the cores with each other and with their servers, and an OpenMP thread that
# spins then makes each small operation take milliseconds.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

import pytest
import torch

if not torch.cuda.is_available():
    torch.set_num_threads(1)
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    gc.set_threshold(50_000)  # as in tests/support/start_up. On a GPU, garbage would hold its memory for too long


def pytest_collection_finish():
    gc.freeze()  # each full collection would take a second to go through the modules of the whole suite


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def quick_child_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support/start_up"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(quantisation, family, **config) -> a small random checkpoint, written once per run."""
    from tests.support.checkpoints import Checkpoint

    written = {}

    def get(quantisation=None, family="glm4_moe", **config):
        key = repr((quantisation, family, config))
        if key not in written:
            written[key] = Checkpoint(tmp_path_factory.mktemp("checkpoint"), quantisation, family, **config)
        return written[key]

    return get
