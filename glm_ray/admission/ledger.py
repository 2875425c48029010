"""What each replica has promised to whom."""

from dataclasses import dataclass, field

from glm_ray.messages import ReplicaReport, Reserve
from glm_ray.settings import Role

# Most replies end long before their max_tokens, which by default is the whole context. Reserving all of it would
# leave the pool idle; a replica that does run out of pages preempts its youngest request and replays it.
RESERVED_OUTPUT_TOKENS = 1024


@dataclass
class Account:
    report: ReplicaReport
    reserved_pages: int = 0
    pages_by_request: dict[str, int] = field(default_factory=dict)

    def pages_for(self, wish: Reserve) -> int:
        output = min(wish.max_tokens, RESERVED_OUTPUT_TOKENS) if self.report.role == "decode" else 0
        return -(-(wish.prompt_tokens + output) // self.report.limits.page_size)

    def has_room(self, wish: Reserve) -> bool:
        limits = self.report.limits
        return (
            len(self.pages_by_request) < limits.max_num_seqs
            and self.reserved_pages + self.pages_for(wish) <= limits.num_pages
        )

    def reserve(self, wish: Reserve) -> None:
        self.pages_by_request[wish.request_id] = self.pages_for(wish)
        self.reserved_pages += self.pages_for(wish)

    def release(self, request_id: str) -> None:
        self.reserved_pages -= self.pages_by_request.pop(request_id, 0)


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # by the address that reports for the replica

    def update(self, reporter: str, report: ReplicaReport) -> None:
        self.accounts.setdefault(reporter, Account(report)).report = report

    def pool(self, role: Role) -> list[Account]:
        return [account for account in self.accounts.values() if account.report.role == role]

    def choose(self, role: Role, wish: Reserve) -> Account | None:
        """The emptiest replica of the pool that has room."""
        roomy = [account for account in self.pool(role) if account.has_room(wish)]
        return min(roomy, key=lambda each: each.reserved_pages / each.report.limits.num_pages, default=None)
