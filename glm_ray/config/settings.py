"""The application's `args` and Admission's `user_config`. docs/configuration.md explains each key."""

import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from glm_ray.config.api_settings import NULL_IS_EMPTY, GenerationOverrides, Hosts, Names, Origins, TemplateKwargs
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.sizes import Size
from glm_ray.config.stray_keys import (
    ARGS,
    SERVE_SECTIONS,
    USER_CONFIG,
    Sections,
    bad_settings_message,
    pool_place,
    stray_keys,
)
from glm_ray.config.vision import VisionConfig
from glm_ray.errors import DeploymentError, describe, unknown_key

Role = Literal["prefill", "decode"]
DEMO = "demo"
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)
MAX_STAGES = 16
POWER_WINDOW_S = 5.0  # a power budget bounds the mean over this long
PROMPT_POWER_SHARE = 0.25  # of the watts above idle, when running streams would take them all
# What `prefill` and `decode` may set for one pool.
POOL_KEYS = (
    "accelerator_type",
    "tensor_parallel_size",
    "context_parallel_size",
    "pipeline_parallel_size",
    "shards_per_gpu",
    "gpu_memory_fraction",
    "max_total_tokens",
    "max_state_checkpoints",
    "host_cache_gib",
    "max_prefill_tokens",
    "max_num_seqs",
    "power_limit_ceiling_watts",
)
_MAX_AMOUNT = 2**20


def _amount_or_auto(value: Any) -> float | None:
    if value is None or value == "auto":
        return None
    with suppress(ValueError):
        if 0 <= (amount := float(str(value))) <= _MAX_AMOUNT:
            return amount
    raise ValueError(f"should be a number with no unit, 0 for off, or auto, not {value!r}")


Amount = Annotated[float | None, BeforeValidator(_amount_or_auto)]  # None stands for auto


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number above zero, or null, not {str(value).lower()}")
    return value


Bound = Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(_not_a_boolean)]  # None stands for no bound


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    place: ClassVar[str]  # in a Serve config

    @classmethod
    def parse(cls, values: Any) -> Self:
        strays = stray_keys(values, SECTIONS, cls.place)
        findings = [f"{key}: {advice}" for key, advice in strays.items()]
        try:
            section = cls.model_validate(
                {key: values[key] for key in values if key not in strays} if strays else values
            )
        except ValidationError as error:
            findings.append(describe(error, cls.model_fields, max_findings=error.error_count()))
        if findings:
            raise DeploymentError(bad_settings_message(findings))
        return section


class Settings(_Section):
    """Each key is also a flag of `glm-ray serve` and `plan`, whose help is the key's description."""

    place = ARGS

    model: str = Field(min_length=1, description="demo, a Hugging Face id, or a folder.")
    revision: str | None = Field(default=None, min_length=1, description="A branch, tag or commit; main if unset.")
    served_model_name: Names = Field(
        default=None, description="The name, or names, that clients use; else the model's."
    )
    chat_template: str | None = Field(default=None, min_length=1, description="A file that replaces the checkpoint's.")
    default_chat_template_kwargs: TemplateKwargs = Field(
        default_factory=dict, description='For requests that don\'t say, such as {"enable_thinking": false}.'
    )
    override_generation_config: Annotated[GenerationOverrides, NULL_IS_EMPTY] = Field(
        default_factory=GenerationOverrides,
        description="Defaults for sampling, and max_new_tokens, which caps replies.",
    )
    tensor_parallel_size: int = Field(default=4, description="Shards that divide each layer: 1, 2, 4 or 8.")
    context_parallel_size: Size = Field(
        default=None, description="Shards that divide a latent cache: a divisor of tensor_parallel_size."
    )
    pipeline_parallel_size: int = Field(
        default=1, ge=1, le=MAX_STAGES, description="Stages of a replica, each tensor_parallel_size shards on one host."
    )
    mode: Literal["disaggregated", "colocated"] = Field(
        default="disaggregated", description="Prefill and decode in two pools, or in one."
    )
    prefill: Annotated[dict[str, Any], NULL_IS_EMPTY] = Field(
        default_factory=dict, description="Keys that differ for this pool, as in --prefill.tensor-parallel-size 8."
    )
    decode: Annotated[dict[str, Any], NULL_IS_EMPTY] = Field(default_factory=dict, description="The same for decode.")
    device: Literal["auto", "cuda", "cpu"] = Field(default="auto", description="Where the shards run.")
    accelerator_type: str | None = Field(
        default=None, min_length=1, description="The kind of GPU to ask Ray for, such as H100; any if unset."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(default="auto", description="float32 is for the CPU only.")
    kv_cache_dtype: Literal["auto", "fp8"] = Field(default="auto", description="fp8 about halves the cache.")
    load_format: Literal["safetensors", "dummy"] = Field(default="safetensors", description="dummy: random weights.")
    language_model_only: bool = Field(default=False, description="Leave the vision tower out, and refuse images.")
    max_model_len: Size = Field(default=None, description="The most tokens in a prompt and its output together.")
    max_prefill_tokens: Size = Field(default=None, description="Prompt tokens per step.")
    max_total_tokens: Size = Field(default=None, description="The KV pool of each replica.")
    max_num_seqs: Size = Field(default=None, description="Requests in a replica at once.")
    max_state_checkpoints: Size = Field(default=None, description="Saved recurrent states of each replica.")
    page_size: Size = Field(default=None, description="Tokens per KV page: 8, 16, 32, 64 or 128.")
    prefix_cache: bool = Field(default=True, description="Reuse the pages of earlier requests.")
    host_cache_gib: Amount = Field(
        default=None, description="Host memory in which each replica keeps prefixes; 0 is off."
    )
    gpu_memory_fraction: float = Field(default=0.92, gt=0, le=1, description="The part of each GPU's memory to use.")
    shards_per_gpu: int = Field(default=1, ge=1, le=64, description="How many shards may share a GPU.")
    peer_all_reduce: bool = Field(default=True, description="Sum small steps through the GPUs' memory, over NVLink.")
    overlap_all_reduce: bool = Field(default=True, description="Overlap a long chunk's exchanges with its compute.")
    power_limit_ceiling_watts: Bound = Field(default=None, description="Refuse a GPU whose power limit is higher.")
    step_timeout_s: float = Field(default=300, gt=0, description="How long a step or a KV transfer may take.")
    speculative_method: Literal["mtp", "ngram", "auto"] = Field(
        default="mtp", description="Draft with the MTP layer, from the request's own tokens, or with the better one."
    )
    speculative_tokens: int = Field(default=0, ge=0, le=7, description="The most tokens to draft in a step, up to 7.")
    adaptive_speculation: bool = Field(default=True, description="Draft fewer when drafts would be a loss.")
    api_key_file: str | None = Field(default=None, min_length=1, description="A file with an API key on each line.")
    require_api_key: bool | Literal["auto"] = Field(
        default="auto", description="Refuse to start with no key. auto: wherever HTTP listens beyond loopback."
    )
    share_cache_between_keys: bool = Field(default=False, description="Let API keys reuse each other's prefixes.")
    allowed_origins: Origins = Field(default_factory=list, description="Origins whose web pages may call the API.")
    allowed_media_domains: Hosts = Field(default_factory=list, description="Hosts from which images may be fetched.")

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Each pool's keys are checked beside those that it inherits, and then have the types of the others."""
        settings, findings = super().parse(values), []
        if settings.prefill and settings.mode == "colocated":
            findings.append("prefill: a colocated deployment has only `decode`. Remove it, or use mode: disaggregated")
        for role in settings.roles:
            given = getattr(settings, role)
            advice = _advice_on_pool_keys(role, given)
            findings += [f"{role}.{key}: {text}" for key, text in advice.items()]
            if not (own := {key: value for key, value in given.items() if key not in advice}):
                continue
            try:
                pool = cls.model_validate(values | own)
                settings = settings.model_copy(update={role: {key: getattr(pool, key) for key in own}})
            except ValidationError as error:
                findings.append(describe(error, max_findings=error.error_count(), section=role))
                if inherited := [str(key) for key, *_ in (at["loc"] for at in error.errors()) if key not in own]:
                    findings[-1] += f". It inherits {getattr(settings, inherited[0])} from `args`: give it its own"
        if findings:
            raise DeploymentError(bad_settings_message(findings))
        return settings

    @model_validator(mode="before")
    @classmethod
    def _a_method_turns_speculation_on(cls, values: Any) -> Any:
        if isinstance(values, dict) and "speculative_method" in values:
            return {"speculative_tokens": 3 if values["speculative_method"] == "mtp" else 7} | values
        return values

    @field_validator("revision", mode="before")
    @classmethod
    def _written_as_text(cls, revision: Any) -> Any:
        if isinstance(revision, int | float):
            raise ValueError("should be in quotes: as a number, YAML reads 1.10 as 1.1, and 0123 as 83")
        return revision

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _fp8_is_e4m3(cls, dtype: Any) -> Any:
        return "fp8" if dtype == "fp8_e4m3" else dtype

    @field_validator("prefill", "decode", mode="before")
    @classmethod
    def _a_section(cls, section: Any) -> Any:
        if section is not None and not isinstance(section, dict):
            raise ValueError(f"should hold keys, such as {{tensor_parallel_size: 8}}, not {section!r}")
        return section

    @field_validator("accelerator_type")
    @classmethod
    def _as_ray_names_it(cls, name: str | None) -> str | None:
        """Ray matches the name exactly, and would wait for ever for any other."""
        if name is None or name == "auto":
            return None
        if not re.fullmatch(r"(?!nvidia)[a-z0-9][\w.-]*", name, re.IGNORECASE | re.ASCII):
            raise ValueError(f"should be Ray's name for one kind of GPU, such as H100 or RTX-PRO-6000, not {name!r}")
        return name.upper() if name.islower() else name

    @field_validator("tensor_parallel_size", "pipeline_parallel_size", "shards_per_gpu", mode="before")
    @classmethod
    def _a_count(cls, count: Any) -> Any:
        """pydantic would take `true` for 1."""
        if isinstance(count, bool):
            raise ValueError(f"should be a whole number, not {str(count).lower()}")
        return count

    @field_validator("tensor_parallel_size")
    @classmethod
    def _supported_size(cls, size: int) -> int:
        if size not in TENSOR_PARALLEL_SIZES:
            raise ValueError("should be 1, 2, 4 or 8")
        return size

    @field_validator("context_parallel_size")
    @classmethod
    def _divides_the_ranks(cls, size: int | None, info: ValidationInfo) -> int | None:
        if size and (ranks := info.data.get("tensor_parallel_size")) and ranks % size:
            raise ValueError(f"should be a divisor of tensor_parallel_size ({ranks}), or auto")
        return size

    @field_validator("host_cache_gib")
    @classmethod
    def _needs_the_prefix_cache(cls, gib: float | None, info: ValidationInfo) -> float | None:
        if gib and info.data.get("prefix_cache") is False:
            raise ValueError("keeps prefixes, so with prefix_cache: false it should be 0, or auto")
        return gib

    @field_validator("require_api_key", mode="wrap")
    @classmethod
    def _boolean_or_auto(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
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
    def served_names(self) -> list[str]:
        """Replies, /status and metrics give the first."""
        names = self.served_model_name or self.model
        return [names] if isinstance(names, str) else names

    @property
    def roles(self) -> tuple[Role, ...]:
        return ("prefill", "decode") if self.mode == "disaggregated" else ("decode",)

    def for_pool(self, role: Role) -> Self:
        """What a replica of that pool goes by. Call it on the deployment's settings, and not on another pool's."""
        return self.model_copy(update=getattr(self, role))

    @property
    def has_unlike_pools(self) -> bool:
        """Each pool then settles its own layout, and a KV transfer may have to reshard."""
        return self.mode == "disaggregated" and bool(self.prefill or self.decode)

    def roles_like(self, role: Role) -> tuple[Role, ...]:
        """The pools that have the layout of this one, and so are planned together."""
        return (role,) if self.has_unlike_pools else self.roles

    @property
    def num_ranks(self) -> int:
        """Of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def has_host_cache(self) -> bool:
        """Once `device` is a real one."""
        if self.host_cache_gib is None:
            return self.prefix_cache and self.device == "cuda"
        return self.host_cache_gib > 0

    def uses_draft_layer(self, config: ModelConfig) -> bool:
        """Raises a DeploymentError if it must, and the checkpoint has none."""
        if not self.speculative_tokens or self.speculative_method == "ngram":
            return False
        if self.speculative_method == "mtp" and not config.num_nextn_predict_layers:
            raise DeploymentError(
                f"speculative_tokens is {self.speculative_tokens}, but this checkpoint has no MTP layer to draft with "
                "(num_nextn_predict_layers in its config.json is 0 or missing). "
                "Set speculative_tokens: 0, or speculative_method: ngram, which needs none."
            )
        return config.num_nextn_predict_layers > 0

    def vision(self, config: ModelConfig) -> VisionConfig | None:
        """None if the deployment takes no images. Otherwise the replicas that take prompts hold the tower."""
        return None if self.language_model_only else config.vision

    def takes_prompts(self, role: Role) -> bool:
        return role == self.roles[0]


def _advice_on_pool_keys(role: Role, given: dict[str, Any]) -> dict[str, str]:
    """By key, for those that a pool's section doesn't take."""
    unknown = {key: unknown_key(key, POOL_KEYS) for key in given if key not in POOL_KEYS}
    shared = {key: f"both pools share it, so it belongs directly {ARGS}" for key in unknown if key in SECTIONS[ARGS]}
    return unknown | stray_keys(given, sections_for_pool(role), pool_place(role), prefix=f"{role}.") | shared


class AdmissionSettings(_Section):
    place = USER_CONFIG

    max_queued_requests: int = Field(default=4096, ge=0, description="Requests that may wait; more get a 429.")
    max_queue_seconds: float = Field(default=60, gt=0, description="How long one may wait before it gets a 503.")
    max_replay_wait_seconds: float = Field(default=1200, gt=0, description="The same for one that lost its replica.")
    priority_between_keys: bool = Field(default=False, description="Let priority count between API keys too.")
    target_step_seconds: Bound = Field(default=0.2, description="How long a step with a prompt in it should take.")
    prompt_tokens_per_prefill_replica: int = Field(
        default=65536, ge=1, description="The backlog that autoscaling aims for."
    )
    streams_per_decode_replica: Size = Field(default=None, description="The same for Decode.")
    power_budget_watts: Bound = Field(default=None, description="The most that all GPUs together draw.")
    gpu_power_budget_watts: Bound = Field(default=None, description="The most that each GPU draws.")
    max_gpu_temperature_c: Bound = Field(default=None, description="A replica with a hotter GPU takes no new requests.")


SECTIONS = {ARGS: Settings.model_fields.keys(), USER_CONFIG: AdmissionSettings.model_fields.keys(), **SERVE_SECTIONS}


def sections_for_pool(role: Role) -> Sections:
    """For a key that was written for one pool, that pool's section comes first."""
    return {pool_place(role): POOL_KEYS, **SECTIONS}


def first_replicas(deployment: dict[str, Any]) -> int:
    """How many replicas an entry of a Serve config's `deployments` starts with."""
    count, scaling = deployment.get("num_replicas"), deployment.get("autoscaling_config") or {}
    return count if isinstance(count, int) else int(scaling.get("initial_replicas") or scaling.get("min_replicas", 1))


def check_deployments(settings: Settings, deployments: dict[str, dict[str, Any]]) -> None:
    """`deployments` is a Serve config's list, by name."""
    AdmissionSettings.parse(deployments.get("Admission", {}).get("user_config") or {})
    if settings.mode == "colocated" and "Prefill" in deployments:
        raise DeploymentError("mode: colocated has no Prefill deployment. Remove it from `deployments`.")
    names = ["Ingress", "Admission", *(role.capitalize() for role in settings.roles)]
    for name, deployment in deployments.items():
        if name not in names:
            raise DeploymentError(f"There is no deployment named {name}. They are {', '.join(names)}.")
        count = deployment.get("num_replicas")
        if count == 0 or (name == "Admission" and count not in (None, 1)):
            raise DeploymentError(f"{name} can't have num_replicas: {count}. Set it to 1.")


def autoscaling_warnings(deployments: dict[str, dict[str, Any]]) -> list[str]:
    """Requests don't pass through Serve on their way to a pool, so a pool needs glm-ray's policy to scale."""
    warnings = []
    for name in ("Prefill", "Decode"):
        scaling = deployments.get(name, {}).get("autoscaling_config")
        if scaling and first_replicas(deployments[name]) and "follow_demand" not in str(scaling.get("policy")):
            warnings.append(
                f"Serve's own autoscaling policy sees no load on {name}. Add to its autoscaling_config: "
                'policy: {policy_function: "glm_ray.app:follow_demand"}'
            )
    return warnings
