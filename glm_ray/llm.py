"""`LLM`: the engine as a library, for batch jobs and evaluations. No Ray. docs/library.md is its manual."""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any, Self, get_args

import psutil
import torch

from glm_ray.api.served_model import ServedModel
from glm_ray.config import hardware
from glm_ray.config.settings import AdmissionSettings, Role, Settings
from glm_ray.errors import DeploymentError, GenerationError
from glm_ray.log import logger
from glm_ray.models.loader.locating import locate, pin_for_start
from glm_ray.offline.batch import Batch
from glm_ray.offline.child_engine import ChildEngine
from glm_ray.offline.outputs import Prepared, RequestOutput
from glm_ray.offline.prompts import Conversation, OneOrEach, Prompt, prepare_all, prepare_conversation, prepare_prompt
from glm_ray.offline.sampling_params import SamplingParams
from glm_ray.offline.terminal import interrupts_held, progress_bar, start_up_status
from glm_ray.replica.engine import Engine
from glm_ray.replica.local import local_engine
from glm_ray.sampling.logits_processors import LogitsProcessors

_DEFAULTS = {"tensor_parallel_size": 1, "mode": "colocated"}
_ONLY_FOR_SERVERS = {"api_key_file", "require_api_key", "share_cache_between_keys", "allowed_origins", "host", "port"}


class LLM:
    """`args` are the server's settings. One rank runs in this process, and several in a child process each."""

    def __init__(
        self, model: str | os.PathLike[str], *, on_progress: Callable[[str], None] | None = None, **args: Any
    ) -> None:
        """`on_progress` is told each phase of the start-up, which a terminal otherwise shows."""
        settings = _parse_settings(os.fspath(model), args)
        self._lock = threading.RLock()
        self.engine: Engine | ChildEngine | None = None  # not public: the benchmarks time its steps
        with nullcontext(on_progress) if on_progress else start_up_status() as report_progress:
            self._start(settings, report_progress)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: OneOrEach = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continues each prompt, and returns the results in their order.

        Raises ValueError before any prompt runs if one is bad, and GenerationError at the end if one failed.
        """

        def prepare(prompt: Prompt, params: SamplingParams) -> Prepared:
            return prepare_prompt(prompt, params, self._model, self.max_model_len)

        return self._run(prepare_all(_as_batch(prompts, Integral), sampling_params, prepare), use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: OneOrEach = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or several, which are written as for /v1/chat/completions."""
        fields = {
            "tools": tools,
            "tool_choice": tool_choice,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }

        def prepare(conversation: Conversation, params: SamplingParams) -> Prepared:
            return prepare_conversation(conversation, params, self._model, self.max_model_len, fields)

        return self._run(prepare_all(_as_batch(messages, Mapping), sampling_params, prepare), use_tqdm)

    def close(self) -> None:
        """Ends its child processes and gives its memory back. The end of the program does so too."""
        with self._lock:
            if isinstance(self.engine, ChildEngine):
                self._close_children()
            self.engine = None
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, settings: Settings, report_progress: Callable[[str], None]) -> None:
        settings = pin_for_start(settings, lambda done: report_progress(f"downloading: {done}"))
        self._model = ServedModel.read(settings, locate(settings, weights=False))
        this_host = hardware.Node(torch.cuda.device_count(), psutil.virtual_memory().total)
        settings = hardware.resolve(settings, self._model.config, [this_host], {"decode": 1}, logger.warning)
        if settings.num_ranks == 1:
            processors = LogitsProcessors(self._model.config.vocab_size, self._model.vocabulary)
            self.engine = local_engine(settings, processors, report_progress)
            self.max_model_len = self.engine.scheduler.limits.max_model_len
        else:
            self.engine = ChildEngine(settings, report_progress)
            self.max_model_len = self.engine.max_model_len
            self._close_children = weakref.finalize(self, self.engine.close)

    def _run(self, prompts: list[Prepared], shows_progress: bool) -> list[RequestOutput]:
        with self._lock:
            if self.engine is None:
                raise RuntimeError("This LLM is closed, or its engine has failed. Make a new one.")
            batch = Batch(self.engine, prompts, self._model.tokenizer)
            total_choices = sum(len(prompt.generation.choices) for prompt in prompts)
            with progress_bar(batch, total_choices, shows_progress) as draw, interrupts_held() as let_interrupt_through:

                def after_step() -> None:
                    draw()
                    let_interrupt_through()

                try:
                    return batch.run(after_step)
                except GenerationError:
                    raise
                except Exception:
                    self.close()  # it stopped in the middle of a step
                    raise


def _parse_settings(model: str, args: dict[str, Any]) -> Settings:
    for key in args:
        if key in _ONLY_FOR_SERVERS:
            raise DeploymentError(f"{key} is for a server, and LLM has no HTTP. Leave it out.")
        if key in get_args(Role):
            raise DeploymentError(f"{key} is for one of a server's two pools, and LLM has one replica. Pass its keys.")
        if key == "accelerator_type":
            raise DeploymentError(f"{key} is for Ray, which LLM doesn't use. Choose GPUs with CUDA_VISIBLE_DEVICES.")
        if key in AdmissionSettings.model_fields:
            raise DeploymentError(f"{key} is for a server's Admission, and LLM has none. Leave it out.")
    if isinstance(args.get("chat_template"), os.PathLike):
        args = args | {"chat_template": os.fspath(args["chat_template"])}
    settings = Settings.parse(_DEFAULTS | args | {"model": model})
    if settings.mode != "colocated":
        raise DeploymentError("LLM is one replica, so it has no prefill pool. Leave `mode` out, or use glm-ray serve.")
    return settings


def _as_batch(given: Any, element_of_one: type) -> list[Any]:
    """A single prompt is a string, a dict, or a list of `element_of_one`."""
    if isinstance(given, str | bytes | Mapping):
        return [given]
    items = list(given.tolist() if hasattr(given, "tolist") else given)  # an array or a tensor
    return [items] if items and isinstance(items[0], element_of_one) else items
