"""The program that checks a fast path, with the fault that the file check-PATH-RANK in $TEST_FAULTS names.

On the CPU, gloo stands in for PyTorch's kernels over the GPUs' memory.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

check = json.loads(sys.argv[1])
file = Path(os.environ["TEST_FAULTS"], f"check-{check['fast_path']}-{check['rank']}")
fault = file.read_text() if file.exists() else None
if fault == "hang":
    file.with_name("hanging").write_text(str(os.getpid()))
    time.sleep(600)

import torch  # noqa: E402

from glm_ray.distributed import peer_all_reduce  # noqa: E402
from glm_ray.distributed.group import Group  # noqa: E402
from glm_ray.worker import fast_path_check  # noqa: E402


def spoilt(total):
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "quit":
        os._exit(0)
    if fault == "wrong":
        total[-1, -1] += 1
    if fault == "last bit":  # of sums that are not whole numbers
        total = torch.where(total == total.round(), total, total.nextafter(total + 1))
    return total


class OverGloo:
    def __init__(self, device, dtype):
        self._group = Group(check["rank"], check["tensor_parallel_size"], joined=True)

    def takes(self, x):
        return True

    def __call__(self, x):
        return spoilt(self._group.all_reduce(x))


if check["gpu_index"] is None:
    peer_all_reduce.PeerAllReduce = OverGloo
    fast_path_check.MIN_OVERLAPPED_TOKENS = 512  # its GEMMs at the real size would take seconds
reduce_scatter = Group.reduce_scatter
Group.reduce_scatter = lambda group, x: spoilt(reduce_scatter(group, x))
if fault in ("gather_shares", "gather_rows", "all_gather", "all_to_all"):
    collective = getattr(Group, fault)

    def with_one_wrong_value(group, *arguments):
        result = collective(group, *arguments)
        written = {"gather_shares": arguments[-1][-1], "gather_rows": arguments[0]}.get(fault, result)
        written.view(-1)[0] += 1
        return result

    setattr(Group, fault, with_one_wrong_value)
fast_path_check.main()
