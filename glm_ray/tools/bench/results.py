"""The file that a benchmark saves. docs/benchmarking.md describes it; only an optional key needs no new version."""

from pathlib import Path
from typing import Literal

import msgspec

from glm_ray.errors import CommandError

FORMAT, VERSION = "glm-ray-bench", 1

Verdict = Literal[
    "reconciled", "failed request", "counter reset", "missing counters", "other traffic", "late compilation"
]


class Totals(msgspec.Struct):
    """None: not reported."""

    requests: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None


class Cell(msgspec.Struct):
    name: str
    parameters: dict[str, int]
    status: Verdict
    notes: list[str]  # the evidence for the status, and caveats
    figures: dict[str, list[float]]  # a value for each round
    usage: Totals
    counters: Totals  # how far they moved
    mean_watts: float | None = None
    peak_temperature_c: float | None = None


class Results(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    kind: str
    started_at: str
    url: str
    engine: str
    engine_version: str | msgspec.UnsetType = msgspec.UNSET  # if its /version says
    bench_version: str | msgspec.UnsetType = msgspec.UNSET  # the release of glm-ray that measured it
    model: str
    max_model_len: int | None
    left_out: list[str] = []  # cells that the model can't hold
    cells: list[Cell] = []
    is_complete: bool = False

    @property
    def engine_release(self) -> str:
        return f"{self.engine} {self.engine_version}" if self.engine_version else self.engine


class _Header(msgspec.Struct):
    format: str | None = None
    version: int = 0


def read_results(path: Path) -> Results:
    try:
        text = path.read_text("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise CommandError(f"{path} was not saved by `glm-ray bench`.")
        if header.version != VERSION:
            raise CommandError(f"{path} has format version {header.version}, and this release reads {VERSION}.")
        return msgspec.json.decode(text, type=Results)
    except OSError as error:
        raise CommandError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise CommandError(f"{path} is not a whole file of `glm-ray bench`: {error}.") from None
