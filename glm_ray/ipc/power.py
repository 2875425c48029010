"""Power: from the process that started a replica to its rank 0, from there to Admission, and back."""

from glm_ray.ipc.records import Record, Tagged


class GpuReading(Record):
    id: str
    joules: float  # its energy counter
    at_s: float  # when that last moved, by its host's monotonic clock
    watts: float  # the mean over a budget's window
    idle_watts: float
    limit_watts: float
    temperature_c: float
    clock_offset_s: float = 0.0  # added to `at_s`, it gives the time on the host of its replica's rank 0

    @property
    def max_watts_above_idle(self) -> float:
        return self.limit_watts - self.idle_watts


class Readings(Tagged):
    gpus: list[GpuReading]  # empty while telemetry is lost


class Power(Record):
    """What a replica draws, and what it would like to."""

    gpus: list[GpuReading]
    is_metered: bool = True  # False: `gpus` is the last that was read
    predicted_watts: float = 0.0  # above idle, of the latest steps
    wanted_watts: float = 0.0  # above idle
    tokens_per_s: float = 0.0  # computed, prompts included, over a budget's window
    prompt_room_tokens: int | None = None  # more that it could soon compute; None: power doesn't limit it
    long_backlog_tokens: int = 0  # left of its long prompts. They take no room from short turns


class GpuAllowance(Record):
    watts: float  # above idle; infinite if there is no bound
    share: float  # of the GPU's draw that is put down to this replica
    idle_watts: float
    others_watts: float = 0.0  # above idle: what other replicas on the GPU expect to draw


class Allowance(Tagged):
    """What Admission lets a replica draw."""

    watts: float  # above idle, on all its GPUs together
    gpus: dict[str, GpuAllowance]
