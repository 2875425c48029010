"""What each replica has promised to whom, and which replica suits a request."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from glm_ray.admission.prefix_index import PrefixIndex
from glm_ray.admission.shared_pages import SharedPages
from glm_ray.config.settings import AdmissionSettings, Role
from glm_ray.integers import cdiv
from glm_ray.ipc.admission import ReplicaReport, Reserve
from glm_ray.ipc.power import Power
from glm_ray.ipc.requests import SHORT_TURN_TOKENS

# Most replies end long before their max_tokens, which by default is the whole context. Reserving all of it would
# leave the pool idle; a replica that does run out of pages preempts a request and replays it.
RESERVED_OUTPUT_TOKENS = 1024
# What a cached token is worth, in tokens of load. Moving a session costs all its tokens, and again if it moves back. A
# prefix that many running requests share must not draw them all to one replica, so each of them halves its worth.
_SESSION_TOKEN_WORTH, _SHARED_TOKEN_WORTH = 64, 4
_REQUEST_LOAD_TOKENS = 8192  # a request takes a slot and a part of each step, even if it shares all its pages


@dataclass
class Account:
    """One replica, and what Admission has promised of it."""

    report: ReplicaReport
    reserved_pages: int = 0  # a page that requests share counts once
    pages_by_request: dict[str, int] = field(default_factory=dict)
    pages_by_key: Counter[bytes] = field(default_factory=Counter)  # shared ones count for each request
    shared_pages: SharedPages = field(init=False)
    prefix_index: PrefixIndex = field(init=False)
    unreported_work_tokens: int = 0  # granted since its last report
    suspects: dict[str, int] = field(default_factory=dict)  # each one's `max_suspects`

    def __post_init__(self) -> None:
        limits = self.report.limits
        # The host has the pool's prefixes too, and lets no one prompt flush them.
        host_tokens = limits.host_tokens + limits.max_model_len if limits.host_tokens else 0
        self.prefix_index = PrefixIndex(max(limits.pool_tokens, host_tokens))
        self.shared_pages = SharedPages(limits.page_size)

    @property
    def used_pages(self) -> int:
        """The replica's own count is the higher when replies outgrow their reservations, or Admission is new."""
        return max(self.reserved_pages, self.report.load.kv_tokens_in_use // self.report.limits.page_size)

    @property
    def used_slots(self) -> int:
        return max(len(self.pages_by_request), self.report.load.running)

    def pages_for(self, request: Reserve) -> int:
        output = min(request.max_tokens, RESERVED_OUTPUT_TOKENS) if self.report.role == "decode" else 0
        tokens = min(request.prompt_tokens + output, self.report.limits.max_model_len)
        return cdiv(tokens, self.report.limits.page_size)

    def work_tokens(self, request: Reserve) -> int:
        """How much of the prompt this replica would probably have to compute."""
        prefix = self.prefix_index.longest_known(request.prefixes)
        return request.prompt_tokens - (prefix[0] if prefix else 0)

    def is_filled_by_key(self, request: Reserve) -> bool:
        """Whether the request would not fit beside its own key's alone."""
        own_pages = min(self.pages_by_key[request.key], self.reserved_pages)
        new_pages = self.pages_for(request) - self.shared_pages.count(request.prefixes)
        return own_pages + new_pages > self.report.limits.num_pages

    def shortage(self, request: Reserve, settings: AdmissionSettings) -> str | None:
        """What keeps this request out, if anything."""
        if request.max_suspects and len(self.suspects) >= min([request.max_suspects, *self.suspects.values()]):
            return "room for requests that may have killed a replica"
        if shortage := self.memory_shortage(request):
            return shortage
        if request.is_replay:  # it is a stream that is already running, so power doesn't hold it up
            return None
        return self._power_shortage(request, settings)

    def _power_shortage(self, request: Reserve, settings: AdmissionSettings) -> str | None:
        if not (power := self.report.load.power):
            return None
        hottest_c = settings.max_gpu_temperature_c
        if hottest_c and power.is_metered and any(gpu.temperature_c > hottest_c for gpu in power.gpus):
            return "cooling (max_gpu_temperature_c)"
        if not self._has_prompt_room(request, power):
            keys = [key for key in ("power_budget_watts", "gpu_power_budget_watts") if getattr(settings, key)]
            return f"power ({' or '.join(keys)})" if keys else None
        return None

    def _has_prompt_room(self, request: Reserve, power: Power) -> bool:
        if power.prompt_room_tokens is None:
            return True
        room_tokens = power.prompt_room_tokens - self.unreported_work_tokens
        if self.work_tokens(request) <= SHORT_TURN_TOKENS:
            room_tokens += power.long_backlog_tokens
        return room_tokens > 0

    def memory_shortage(self, request: Reserve) -> str | None:
        if self.used_slots >= self.report.limits.max_num_seqs:
            return "request slots (max_num_seqs)"
        missing_pages = self.used_pages + self.pages_for(request) - self.report.limits.num_pages
        if missing_pages > 0 and missing_pages > self.shared_pages.count(request.prefixes):
            return "KV memory (max_total_tokens)"
        return None

    def cost(self, request: Reserve) -> int:
        """The replica's load in tokens, less a bonus for the prefix that it probably has cached.

        Whether that is still cached is a guess. A wrong one costs time, and never changes a result.
        """
        load_tokens = self.used_pages * self.report.limits.page_size + self.used_slots * _REQUEST_LOAD_TOKENS
        if not (prefix := self.prefix_index.longest_known(request.prefixes)):
            return load_tokens
        worth = max(_SHARED_TOKEN_WORTH, _SESSION_TOKEN_WORTH >> self.shared_pages.users[prefix])
        return load_tokens - worth * prefix[0]

    def reserve(self, request: Reserve) -> None:
        self.pages_by_request[request.request_id] = self.pages_for(request)
        self.reserved_pages += self.pages_for(request)
        self.pages_by_key[request.key] += self.pages_for(request)
        if request.max_suspects:
            self.suspects[request.request_id] = request.max_suspects
        if self.report.limits.has_prefix_cache:
            self.prefix_index.add(request.prefixes)
            self.reserved_pages -= self.shared_pages.add(request.request_id, request.prefixes)

    def release(self, request: Reserve) -> None:
        request_id = request.request_id
        num_pages = self.pages_by_request.pop(request_id, 0)
        self.reserved_pages -= num_pages - self.shared_pages.remove(request_id)
        self.pages_by_key[request.key] -= num_pages
        if not self.pages_by_key[request.key]:
            del self.pages_by_key[request.key]
        self.suspects.pop(request_id, None)

    def status(self) -> dict[str, Any]:
        """The replica's entry in /status."""
        report, limits, num_stages = self.report, self.report.limits, len(self.report.stages) or 1
        return {
            "id": report.id,
            "role": report.role,
            "shard_pids": report.shard_pids,
            "draining": report.draining,
            **{key: count for key, count in asdict(report.load).items() if key != "power"},
            "cards": [gpu.id for gpu in report.load.power.gpus] if report.load.power else [],
            "kv_tokens_reserved": self.reserved_pages * limits.page_size,
            "kv_tokens_total": limits.pool_tokens,
            "kv_bytes_per_rank": limits.num_pages * limits.page_bytes,
            "host_tokens_total": limits.host_tokens,
            "tensor_parallel_size": len(report.shard_pids) // num_stages,
            "context_parallel_size": limits.context_parallel_size,
            "pipeline_parallel_size": num_stages,
            "stages": [asdict(stage) for stage in report.stages],
            **report.fast_paths._asdict(),
            "state_blocks_total": limits.max_num_seqs + limits.num_checkpoints if limits.has_state else 0,
            "page_size": limits.page_size,
            "max_model_len": limits.max_model_len,
            "max_prefill_tokens": limits.max_prefill_tokens,
            "max_num_seqs": limits.max_num_seqs,
            "max_state_checkpoints": limits.num_checkpoints,
        }


class _Granted(NamedTuple):
    request: Reserve
    addresses: dict[Role, str]  # of the replicas that still hold room for it


class Ledger:
    """A grant names replicas by their addresses, so it can be entered before they have reported."""

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # by the address of the replica's rank 0
        self.reporters: dict[str, str] = {}  # rank 0's address, by the address that sends the replica's reports
        self._grants: dict[str, _Granted] = {}  # by request

    def update(self, reporter: str, report: ReplicaReport) -> bool:
        """True if the replica has joined its pool, or left it."""
        if account := self.accounts.get(report.address):
            was_draining, account.report = account.report.draining, report
            account.unreported_work_tokens = 0
            return report.draining != was_draining
        self.reporters[reporter] = report.address
        account = self.accounts[report.address] = Account(report)
        for request, addresses in self._grants.values():
            if report.address in addresses.values():
                account.reserve(request)
        return True

    def forget(self, reporter: str) -> ReplicaReport | None:
        """Returns the replica's last report."""
        address = self.reporters.pop(reporter, None)
        return self.accounts.pop(address).report if address else None

    def drained(self) -> list[str]:
        """The reporters of leaving replicas that no grant names."""
        accounts = ((reporter, self.accounts[address]) for reporter, address in self.reporters.items())
        return [reporter for reporter, account in accounts if account.report.draining and not account.pages_by_request]

    def pool(self, role: Role) -> list[Account]:
        """The replicas that take new requests."""
        return [
            account for account in self.accounts.values() if account.report.role == role and not account.report.draining
        ]

    def choose(self, role: Role, request: Reserve, settings: AdmissionSettings) -> Account | None:
        roomy = (account for account in self.pool(role) if not account.shortage(request, settings))
        return min(roomy, key=lambda account: account.cost(request), default=None)

    def enter(self, request: Reserve, addresses: dict[Role, str]) -> None:
        self._grants[request.request_id] = _Granted(request, dict(addresses))
        for role, address in addresses.items():
            if account := self.accounts.get(address):
                if role == "prefill" or "prefill" not in addresses:
                    account.unreported_work_tokens += account.work_tokens(request)
                account.reserve(request)

    def clear(self, request_id: str) -> None:
        """It is no longer suspected of killing replicas."""
        if granted := self._grants.get(request_id):
            self._grants[request_id] = granted._replace(request=replace(granted.request, max_suspects=None))
            for address in granted.addresses.values():
                if account := self.accounts.get(address):
                    account.suspects.pop(request_id, None)

    def release(self, request_id: str) -> None:
        if granted := self._grants.pop(request_id, None):
            for address in granted.addresses.values():
                self._release_on(address, granted.request)

    def release_prefill(self, request_id: str) -> None:
        """Its KV has reached the decode replica."""
        granted = self._grants.get(request_id)
        if granted and "prefill" in granted.addresses:
            self._release_on(granted.addresses.pop("prefill"), granted.request)

    def _release_on(self, address: str, request: Reserve) -> None:
        if account := self.accounts.get(address):
            account.release(request)
