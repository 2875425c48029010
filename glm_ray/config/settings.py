"""The application's `args` and Admission's `user_config`. docs/configuration.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from glm_ray.errors import DeploymentError, describe

Role = Literal["prefill", "decode"]
DEMO = "demo"
POWER_WINDOW_S = 5.0  # a power budget bounds the mean over this long
PROMPT_POWER_SHARE = 0.25  # of the watts above idle, when running streams would take them all


def _size_or_auto(value: Any) -> int | None:
    if value is None or value == "auto":
        return None
    if not str(value).isdecimal() or int(value) < 1:
        raise ValueError(f"should be a whole number above zero, or auto, not {value!r}")
    return int(value)


Size = Annotated[int | None, BeforeValidator(_size_or_auto)]  # None stands for auto


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number above zero, or null, not {str(value).lower()}")
    return value


Bound = Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(_not_a_flag)]  # None stands for no bound


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, values: Any) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise DeploymentError(f"Bad setting. {describe(error, cls.model_fields)}.") from None


class Settings(_Section):
    model: str = Field(min_length=1)
    revision: str | None = Field(default=None, min_length=1)
    served_model_name: str | None = None
    tensor_parallel_size: int = 4
    mode: Literal["disaggregated", "colocated"] = "disaggregated"
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    load_format: Literal["safetensors", "dummy"] = "safetensors"
    max_model_len: Size = None
    max_prefill_tokens: Size = None
    max_total_tokens: Size = None
    max_num_seqs: Size = None
    max_state_checkpoints: Size = None
    page_size: Size = None
    prefix_cache: bool = True
    gpu_memory_fraction: float = Field(default=0.92, gt=0, le=1)
    shards_per_gpu: int = Field(default=1, ge=1, le=64)
    peer_all_reduce: bool = False
    power_limit_ceiling_watts: Bound = None
    step_timeout_s: float = Field(default=300, gt=0)
    speculative_tokens: int = Field(default=0, ge=0, le=7)
    adaptive_speculation: bool = True
    api_key_file: str | None = Field(default=None, min_length=1)
    require_api_key: bool | Literal["auto"] = "auto"
    share_cache_between_keys: bool = False

    @field_validator("revision", mode="before")
    @classmethod
    def _written_as_text(cls, revision: Any) -> Any:
        if isinstance(revision, int | float):
            raise ValueError("should be in quotes: as a number, YAML reads 1.10 as 1.1, and 0123 as 83")
        return revision

    @field_validator("tensor_parallel_size")
    @classmethod
    def _supported_size(cls, size: int) -> int:
        if size not in (1, 2, 4, 8):
            raise ValueError("should be 1, 2, 4 or 8")
        return size

    @field_validator("require_api_key", mode="wrap")
    @classmethod
    def _flag_or_auto(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"should be true, false or auto, not {value!r}") from None

    @field_validator("page_size")
    @classmethod
    def _supported_page(cls, size: int | None) -> int | None:
        if size not in (None, 8, 16, 32, 64, 128):
            raise ValueError("should be 8, 16, 32, 64, 128 or auto")
        return size

    @property
    def roles(self) -> tuple[Role, ...]:
        return ("prefill", "decode") if self.mode == "disaggregated" else ("decode",)

    def takes_prompts(self, role: Role) -> bool:
        return role == self.roles[0]


class AdmissionSettings(_Section):
    max_queued_requests: int = Field(default=4096, ge=0)
    max_queue_seconds: float = Field(default=60, gt=0)
    max_replay_wait_seconds: float = Field(default=1200, gt=0)
    prompt_tokens_per_prefill_replica: int = Field(default=65536, ge=1)
    streams_per_decode_replica: Size = None
    power_budget_watts: Bound = None
    gpu_power_budget_watts: Bound = None
    max_gpu_temperature_c: Bound = None


def first_replicas(deployment: dict[str, Any]) -> int:
    """How many an entry of a Serve config's `deployments` starts with."""
    count, scaling = deployment.get("num_replicas"), deployment.get("autoscaling_config") or {}
    return count if isinstance(count, int) else int(scaling.get("initial_replicas") or scaling.get("min_replicas", 1))


def pool_replicas(settings: Settings, deployments: dict[str, dict[str, Any]]) -> int:
    return sum(first_replicas(deployments.get(role.capitalize(), {})) for role in settings.roles)


def check_deployments(settings: Settings, deployments: dict[str, dict[str, Any]]) -> None:
    """`deployments` is a Serve config's list, by name."""
    AdmissionSettings.parse(deployments.get("Admission", {}).get("user_config") or {})
    if settings.mode == "colocated" and "Prefill" in deployments:
        raise DeploymentError("mode: colocated has no Prefill deployment. Remove it from `deployments`.")
    names = ["Ingress", "Admission", *(role.capitalize() for role in settings.roles)]
    for name, deployment in deployments.items():
        if name not in names:
            raise DeploymentError(f"There is no deployment named {name}. They are {', '.join(names)}.")
        if (count := deployment.get("num_replicas")) == 0 or (name == "Admission" and count not in (None, 1)):
            raise DeploymentError(f"{name} can't have num_replicas: {count}. Set it to 1.")
