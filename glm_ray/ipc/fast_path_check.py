"""What a rank tells the child process that checks a fast path for it."""

from pathlib import Path

import msgspec


class Check(msgspec.Struct, frozen=True):
    fast_path: str  # a field of `FastPaths`
    rank: int
    tensor_parallel_size: int
    context_parallel_size: int
    hidden_size: int
    dtype: str
    gpu_index: int | None
    shares_gpu: bool
    rendezvous_path: str
    timeout_s: float

    @property
    def passed_file(self) -> Path:
        """An exit status won't do: in a process that ignores SIGCHLD, as Ray's workers may, every child's reads 0."""
        return Path(f"{self.rendezvous_path}-passed-{self.rank}")

    @property
    def cause_file(self) -> Path:
        """Where the child says why it failed."""
        return Path(f"{self.rendezvous_path}-cause-{self.rank}")

    @property
    def failed_file(self) -> Path:
        """It exists once any rank's child has failed, for which the others might wait until the time is up."""
        return Path(f"{self.rendezvous_path}-failed")
