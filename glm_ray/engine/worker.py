"""One rank's start-up, in the phases that a replica takes all its ranks through together.

`load` has no collective in it, so ranks may take as long as they like and finish far apart.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from glm_ray.engine import cards, sizing
from glm_ray.engine.cache import page_bytes, state_bytes
from glm_ray.engine.engine import Engine
from glm_ray.engine.runner import Runner, blank_step
from glm_ray.engine.scheduler import Scheduler
from glm_ray.kernels.dispatch import operations_for
from glm_ray.kernels.operands import FP8
from glm_ray.messages import Limits
from glm_ray.models.config_files import read_config
from glm_ray.models.demo import locate
from glm_ray.models.families import FAMILIES
from glm_ray.models.interface import Parts
from glm_ray.models.loader import Loader
from glm_ray.models.parallel import Group
from glm_ray.models.sources import Dummy, Safetensors
from glm_ray.settings import Role, Settings

_PROBE_ROWS = 1024
_PROBE_SEQUENCES = 64
_LONG_CONTEXT_ROWS = 512


class Worker:
    """`settings` has a real device and dtype, not `auto`. Call everything from one thread."""

    def __init__(
        self, settings: Settings, role: Role, rank: int, device: torch.device, report: Callable[[str], None]
    ) -> None:
        self.settings, self.role, self.device = settings, role, device
        self.group = Group(rank, settings.tensor_parallel_size)
        self._report = report
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # first, since importing FlashInfer already makes CUDA calls
        self._ops = operations_for(device)

    def load(self, folder: Path) -> None:
        settings = self.settings
        self._config = config = read_config(folder)
        if self.device.type == "cuda":
            cards.wait_for_budget(settings, config.weight_bytes(self._dtype.itemsize) // self.group.size)
        source = Dummy(config, self.device) if settings.load_format == "dummy" else Safetensors(folder)
        loader = Loader(source, self.device, self._dtype, self._report_tensor)
        kv_dtype = FP8 if settings.kv_cache_dtype == "fp8" else self._dtype
        self._model = FAMILIES[config.model_type](Parts(config, loader, self.group, self._ops, kv_dtype))
        if self.device.type == "cuda":
            probe = self._probe()
            for rows in _powers_of_two(probe.limits.max_model_len):
                self._report(f"compiling kernels for {rows} rows")
                _run_blank(probe, [rows])

    def join(self, rendezvous_path: str) -> Limits:
        """Meet the other ranks, and return the sizes that this one can hold."""
        self._report("meeting the other ranks")
        if self.device.type == "cuda" and self.settings.shards_per_gpu > 1:
            cards.share_card_with_peers(self.group.rank)
        self.group.join(rendezvous_path, self.device, self.settings.step_timeout_s)
        declared, max_positions = self._model.cache, self._config.max_position_embeddings
        bytes_per_page = page_bytes(declared, sizing.page_size(self.settings))
        gpu = self._measure() if self.device.type == "cuda" else None
        return sizing.resolve(self.settings, self.role, max_positions, bytes_per_page, gpu, state_bytes(declared))

    def allocate(self, limits: Limits) -> None:
        """Make the KV pool, and run every shape of step once, so that nothing compiles while serving."""
        self._report("allocating the KV pool")
        self.runner = self._runner(limits)
        if self.device.type != "cuda":
            _run_blank(self.runner, [1])
            return
        self._report("capturing CUDA graphs")
        if self.role == "decode":
            self.runner.capture_decode_graphs()
        if self.settings.takes_prompts(self.role):
            self.runner.capture_chunk_graphs()
        torch.cuda.empty_cache()  # what the captures' own stream cached is of no use to any step
        for rows in _powers_of_two(limits.max_prefill_tokens + limits.max_num_seqs):
            self._report(f"warming up with {rows} rows")
            whole, rest = divmod(rows, limits.max_model_len)
            row_counts = [rest] * (rest > 0) + [limits.max_model_len] * whole
            _run_blank(self.runner, row_counts[: limits.max_num_seqs])
        self._report("warming up with the longest context")
        for rows in (1, 2, _LONG_CONTEXT_ROWS):
            _run_blank(self.runner, [min(rows, limits.max_prefill_tokens, limits.max_model_len)], limits.max_model_len)

    @property
    def layout(self) -> str:
        """Equal on two replicas exactly when one can use the other's pages."""
        settings = self.settings
        facts = (
            *(settings.model, settings.load_format, settings.device, settings.dtype, self.group.size),
            *(self._config.model_dump_json(), self.runner.limits.page_size, repr(self._model.cache)),
        )
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()

    def _report_tensor(self, name: str) -> None:
        layer = re.search(r"\.layers\.(\d+)\.", name)
        self._report(f"loading layer {int(layer[1]) + 1} of {self._config.num_hidden_layers}" if layer else "loading")

    def _runner(self, limits: Limits) -> Runner:
        return Runner(self._model, self._ops, self.group, self._config.vocab_size, limits, self.device)

    def _probe(self) -> Runner:
        rows = min(_PROBE_ROWS, self._config.max_position_embeddings)
        return self._runner(Limits(sizing.page_size(self.settings), 0, rows, rows, _PROBE_SEQUENCES))

    def _measure(self) -> sizing.GpuMemory:
        """These steps also make NCCL allocate its buffers, before the room that is left is read."""
        probe, peaks = self._probe(), []
        for row_counts in ([probe.limits.max_model_len], [1] * _PROBE_SEQUENCES):
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            _run_blank(probe, row_counts)
            peaks.append((torch.cuda.max_memory_allocated() - before) // sum(row_counts))
        del probe  # its recurrent state can be gigabytes
        return sizing.GpuMemory(cards.room_bytes(self.settings), *peaks)


def _powers_of_two(most: int) -> list[int]:
    return [2**exponent for exponent in range((most - 1).bit_length())] + [most]


def _run_blank(runner: Runner, row_counts: list[int], length: int | None = None) -> None:
    runner.launch(blank_step(row_counts, [length] if length else None)).wait()


def local_engine(settings: Settings, report: Callable[[str], None] = lambda _: None) -> Engine:
    """A colocated TP1 engine in this process, with no Ray. `settings` has a real device and dtype."""
    settings = settings.model_copy(update={"tensor_parallel_size": 1, "mode": "colocated"})
    device = torch.device("cuda", torch.cuda.current_device()) if settings.device == "cuda" else torch.device("cpu")
    worker = Worker(settings, "decode", 0, device, report)
    worker.load(locate(settings.model, weights=settings.load_format != "dummy"))
    limits = worker.join(rendezvous_path="")
    worker.allocate(limits)
    return Engine(Scheduler(limits, settings.prefix_cache), worker.runner.launch)
