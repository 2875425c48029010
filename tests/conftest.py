import os

# Read when torch is imported. Tests share the cores with each other and with their servers, and an OpenMP thread that
# spins then makes each small operation take milliseconds.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

import pytest
import torch

if not torch.cuda.is_available():
    torch.set_num_threads(1)
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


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
