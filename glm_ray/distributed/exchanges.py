"""Runs a long chunk's exchanges on a second CUDA stream, beside the compute of the first.

An exchange is a function that issues collectives, and may do a little work between them. It starts after all that the
compute stream has been given so far, and after the exchanges before it. So collectives keep the order of their calls,
provided that the compute stream issues one of its own only after `wait_for_all`.

torch reuses a freed tensor's memory in the order of the stream that allocated it. So a function, and with it the
tensors that it was bound to, is kept until the compute stream has waited for it. Whatever that stream is to read comes
from `new_outputs`, and is kept as long.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from glm_ray.kernels.runtime import devices

Result = TypeVar("Result")

# A persistent kernel's block fills a multiprocessor, so NCCL's blocks can run beside them only on others. The
# exchanges' communicator is held to this many, and persistent kernels leave them free while one is under way.
EXCHANGE_MULTIPROCESSORS = 16


class _UnderWay(NamedTuple):
    function: Callable[[], object]
    outputs: list[Tensor]
    event: Any  # of its end, on a GPU


class Exchange(Generic[Result]):
    def __init__(self, stream: "ExchangeStream", number: int, result: Result) -> None:
        self._stream, self._number, self._results = stream, number, [result]

    def wait(self) -> Result:
        """The compute stream waits, and the host goes on. It gives the result away, so call it once."""
        self._stream.wait_for_first(self._number)
        return self._results.pop()


class ExchangeStream:
    """Without a GPU, an exchange has ended when `start` returns."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._compute_stream: torch.cuda.Stream | None = None
        self._under_way: deque[_UnderWay] = deque()
        self._outputs: list[Tensor] = []  # of the exchange that is starting
        self._num_started = 0
        self.is_starting = False  # an exchange's function is running
        self._spare_events: list[torch.cuda.Event] = []  # making one takes the host longer than recording it

    @property
    def is_idle(self) -> bool:
        """The compute stream has waited for every exchange."""
        return not self._under_way

    def start(self, function: Callable[[], Result]) -> Exchange[Result]:
        if not self._under_way:
            self._compute_stream = torch.cuda.current_stream() if self._stream else None
            devices.reserve_multiprocessors(EXCHANGE_MULTIPROCESSORS)
        event = None
        if self._stream:
            event = self._spare_events.pop() if self._spare_events else torch.cuda.Event()
            event.record(self._compute_stream)
            event.wait(self._stream)
        self._switch(to_own_stream=True)
        self.is_starting = True
        try:
            result = function()
        finally:
            self.is_starting = False
            self._switch(to_own_stream=False)
        if event:
            event.record(self._stream)
        self._under_way.append(_UnderWay(function, self._outputs, event))
        self._outputs = []
        self._num_started += 1
        return Exchange(self, self._num_started, result)

    def new_outputs(self, shares: Sequence[Tensor], num_ranks: int) -> list[Tensor]:
        """For an exchange's function to gather into: memory of the compute stream, which that has finished with."""
        self._switch(to_own_stream=False)
        outputs = [share.new_empty((num_ranks * share.shape[0], *share.shape[1:])) for share in shares]
        self._switch(to_own_stream=True)
        self._outputs += outputs
        return outputs

    def cache_memory(self, size_bytes: int) -> None:
        """Leaves torch one block, from which to cut the tensors that exchanges make for themselves."""
        assert self._stream is not None
        with torch.cuda.stream(self._stream):
            torch.empty(size_bytes, dtype=torch.uint8, device=self._stream.device)

    def wait_for_first(self, count: int) -> None:
        ended = [self._under_way.popleft() for _ in range(count - self._num_started + len(self._under_way))]
        if ended and self._compute_stream:
            ended[-1].event.wait(self._compute_stream)
            self._spare_events += [exchange.event for exchange in ended]
        if not self._under_way:
            devices.reserve_multiprocessors(0)

    def wait_for_all(self) -> None:
        self.wait_for_first(self._num_started)

    def _switch(self, to_own_stream: bool) -> None:
        """`torch.cuda.stream` looks the device and its stream up again each time, and a layer has dozens of these."""
        if stream := self._stream if to_own_stream else self._compute_stream:
            torch.cuda.set_stream(stream)
