"""Ranks the layouts and cache types that some GPUs allow, by the sessions that each holds."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

from glm_ray.cli.planning import ApplicationPlan, Host, plan_application, profiles_for
from glm_ray.config import hardware
from glm_ray.config.model_config import ModelConfig
from glm_ray.config.parallel import context_parallel_sizes
from glm_ray.config.settings import MAX_STAGES, TENSOR_PARALLEL_SIZES, Role, Settings
from glm_ray.config.stages import max_stages
from glm_ray.errors import DeploymentError
from glm_ray.memory.remedies import stage_counts
from glm_ray.memory.sessions import Sessions, count_sessions
from glm_ray.memory.sizing import Memory

_BFLOAT16_BYTES = 2


@dataclass(frozen=True)
class Layout:
    plan: ApplicationPlan
    chosen: dict[str, Any]  # the settings that the ranking gave it

    @property
    def has_exact_cache(self) -> bool:
        return self.plan.settings.kv_cache_dtype == "auto"

    def sessions(self, context_tokens: int) -> Sessions:
        if not self.plan.fits:
            return Sessions()
        pools = {role: pool.limits for role, pool in self.plan.pools.items()}
        return count_sessions(context_tokens, pools, self.plan.replicas, self.plan.is_host_cache_known)


class LayoutSearch:
    """For pools that are alike. Settings whose keys are `given` stay as they are."""

    def __init__(
        self,
        settings: Settings,
        given: Collection[str],
        config: ModelConfig,
        host: Host,
        context_tokens: int,
        on_progress: Callable[[str], None],
    ) -> None:
        self._settings, self._given, self._config = settings.model_copy(update={"device": "cuda"}), given, config
        self._context_tokens, self._on_progress = context_tokens, on_progress
        self._bounds_context = bool(settings.max_model_len or settings.max_total_tokens)
        self._host, self._profiles = host, profiles_for(config)
        self._weight_bytes = config.weight_bytes(_BFLOAT16_BYTES)

    def ranked(self) -> list[Layout]:
        """Those that hold a session, the best first. Among equals the order of `_choices` stands.

        An FP8 cache holds more tokens, but changes results, so it leads only where no exact one is of use.
        """

        def merit(layout: Layout) -> tuple[int, ...]:
            plan, sessions = layout.plan, layout.sessions(self._context_tokens)
            return not plan.caveat, layout.has_exact_cache, sessions.running, sessions.cached, -plan.num_gpus

        return sorted(self._usable(self._host), key=merit, reverse=True)

    def nearest(self) -> Layout:
        """Where none holds a session: one replica of each pool of the roomiest. Raises what rules even that out."""
        if not (choices := list(self._choices(self._host))):
            least = self._settings.model_copy(update=next(self._all_choices(self._host)))
            shortage = hardware.gpu_shortage(least, self._host.nodes, dict.fromkeys(least.roles, 1))
            raise DeploymentError(f"{shortage} To rank what they allow, leave out the flags that set the layout.")
        roomiest = max(choices, key=lambda choice: (self._num_ranks(choice), choice["kv_cache_dtype"] == "fp8"))
        if not self._bounds_context:  # so that the advice for it is advice that holds a session
            roomiest = roomiest | {"max_model_len": self._context_tokens}
        return self._plan(roomiest, self._host, fills_gpus=False)

    def on_fewest_gpus(self) -> Layout | None:
        """A layout that holds a session, on any number of such GPUs. More than a host for each stage add nothing."""
        whole_hosts = (count * self._host.gpus_per_host for count in range(1, 2 * MAX_STAGES + 1))
        hosts = map(self._host.with_gpus, sorted({*TENSOR_PARALLEL_SIZES, *whole_hosts}))
        return next((layout for host in hosts for layout in self._usable(host)), None)

    def _options(self, key: str, values: list[Any]) -> list[Any]:
        return [getattr(self._settings, key)] if key in self._given else values

    def _num_ranks(self, choice: dict[str, Any]) -> int:
        return self._settings.model_copy(update=choice).num_ranks

    def _budget_bytes(self, host: Host) -> int:
        return Memory(host.gpu_bytes or 0).budget_bytes(self._settings)

    def _all_choices(self, host: Host) -> Iterator[dict[str, Any]]:
        """The exact cache and the simpler layouts come first. Stages are as wide as a host allows."""
        dividing = self._settings.context_parallel_size or 1
        widths = self._options("tensor_parallel_size", [size for size in TENSOR_PARALLEL_SIZES if size % dividing == 0])
        modes = self._options("mode", ["colocated", "disaggregated"])
        host_shards = host.nodes[0].gpus * self._settings.shards_per_gpu
        widest = max((size for size in widths if size <= host_shards), default=widths[0])
        sufficient = stage_counts(self._weight_bytes, widest * self._budget_bytes(host))
        counts = [count for count in sufficient if count <= max_stages(self._config)]
        for cache in self._options("kv_cache_dtype", ["auto", "fp8"] if host.has_fp8 else ["auto"]):
            for mode, ranks in product(modes, widths):
                yield {"tensor_parallel_size": ranks, "mode": mode, "kv_cache_dtype": cache}
            for count, mode in product([] if "pipeline_parallel_size" in self._given else counts, modes):
                shape = {"tensor_parallel_size": widest, "pipeline_parallel_size": count}
                yield shape | {"mode": mode, "kv_cache_dtype": cache}

    def _choices(self, host: Host) -> Iterator[dict[str, Any]]:
        """What the GPUs could run if memory were no limit."""
        for choice in self._all_choices(host):
            settings = self._settings.model_copy(update=choice)
            if not hardware.gpu_shortage(settings, host.nodes, dict.fromkeys(settings.roles, 1)):
                yield choice

    def _usable(self, host: Host) -> Iterator[Layout]:
        """Each stage delays every token, so a cache type gets no more of them once fewer have given a roomy layout."""
        settled = set()
        by_depth = groupby(
            self._choices(host), lambda each: (each["kv_cache_dtype"], each.get("pipeline_parallel_size"))
        )
        for (cache, _), choices in by_depth:
            if cache in settled:
                continue
            for layout in filter(None, (self._if_usable(choice, host) for choice in choices)):
                if not layout.plan.caveat:
                    settled.add(cache)
                yield layout

    def _if_usable(self, choice: dict[str, Any], host: Host) -> Layout | None:
        """A profile run takes seconds, so a choice whose weights alone are too large gets none."""
        if self._weight_bytes > self._budget_bytes(host) * self._num_ranks(choice):
            return None
        try:
            layout = self._plan(choice, host, fills_gpus=True)
            layout.plan.check_host_cache()
        except DeploymentError:  # the model can't be divided so, or the hosts can't hold so many caches
            return None
        return layout if self._holds_a_session(layout) else None

    def _holds_a_session(self, layout: Layout) -> bool:
        return layout.sessions(self._context_tokens).running > 0

    def _plan(self, choice: dict[str, Any], host: Host, fills_gpus: bool) -> Layout:
        """It divides a latent cache as far as NVLink goes, which holds the most."""
        settings = self._settings.model_copy(update=choice)
        self._on_progress(f"Planning {settings.num_ranks} ranks, kv_cache_dtype {settings.kv_cache_dtype}")
        if "context_parallel_size" not in self._given:
            sizes = context_parallel_sizes(settings, self._config)
            choice = choice | {"context_parallel_size": max(size for size in sizes if size <= host.linked_gpus)}
        count = hardware.max_replicas(settings, host.nodes) if fills_gpus else len(settings.roles)
        replicas: dict[Role, int] = {"decode": count}
        if settings.mode == "disaggregated":
            replicas = {"prefill": count // 2, "decode": count - count // 2}

        def layout_with(chosen: dict[str, Any]) -> Layout:
            changed = self._settings.model_copy(update=chosen)
            hosts = dict.fromkeys(replicas, host)
            return Layout(
                plan_application(changed, self._config, hosts, replicas, lambda _: None, self._profiles), chosen
            )

        layout = layout_with(choice)
        if self._holds_a_session(layout) or self._bounds_context:
            return layout
        # On `auto`, the chunk and the slots give way only to a short context.
        longer = layout_with(choice | {"max_model_len": self._context_tokens})
        return longer if self._holds_a_session(longer) else layout
