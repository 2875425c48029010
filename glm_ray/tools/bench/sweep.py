"""The search for the most sessions that a server carries."""

from dataclasses import dataclass


@dataclass
class Sweep:
    """Doubles until a count is not carried, and then bisects."""

    first: int = 4
    ceiling: int = 1024
    precision_percent: int = 10  # how far below the true answer `most_carried` may end
    most_carried: int = 0
    fewest_not_carried: int | None = None

    def next_count(self) -> int | None:
        """None once the answer is known."""
        if self.fewest_not_carried is None:
            if self.most_carried == self.ceiling:
                return None
            return min(2 * self.most_carried or self.first, self.ceiling)
        untried = self.fewest_not_carried - self.most_carried - 1
        if 100 * untried <= self.precision_percent * self.most_carried:
            return None
        return (self.most_carried + self.fewest_not_carried) // 2

    def record(self, count: int, is_carried: bool) -> None:
        if is_carried:
            self.most_carried = count
        else:
            self.fewest_not_carried = count
