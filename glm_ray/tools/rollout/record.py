"""The file that a rollout leaves. docs/rollouts.md describes it; a change to it needs a new version."""

from typing import Any, Literal

import msgspec

from glm_ray.tools.bench.results import Cell

FORMAT, VERSION = "glm-ray-rollout", 1

Method = Literal["first", "live", "side by side", "stop first"]
Outcome = Literal["unfinished", "dry run", "refused", "succeeded", "failed", "interrupted"]
Identity = dict[str, Any]


class Step(msgspec.Struct):
    after_s: float
    text: str


class Record(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    started_at: str
    operator: str
    config_path: str
    outcome: Outcome = "unfinished"
    error: str | None = None
    is_restored: bool | None = None  # None: there was nothing to restore
    method: Method | None = None
    previous: dict[str, Any] | None = None
    candidate: dict[str, Any] | None = None
    neighbours_before: dict[str, Identity] = {}
    neighbours_after: dict[str, Identity] = {}
    smoke_text: str | None = None
    bench: Cell | None = None
    steps: list[Step] = []


def without_secrets(config: Any) -> Any:
    """Keys and tokens travel in a `runtime_env`, so of that only the names of its variables are kept."""

    def hide(value: Any, key: str = "") -> Any:
        if key == "runtime_env" and isinstance(value, dict):
            return {name: sorted(entry) if name == "env_vars" else "not recorded" for name, entry in value.items()}
        if isinstance(value, dict):
            return {name: hide(entry, name) for name, entry in value.items()}
        return list(map(hide, value)) if isinstance(value, list) else value

    return hide(config)
