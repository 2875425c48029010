"""What a sublayer knows of the two halves in which models/overlap.py runs a long chunk."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

# What a sublayer's `prepare_share` makes for a rank's share of the tokens, and later gets back for all of them. Each
# is a tensor [tokens, any], or None, and only that sublayer knows what they are.
Gathered = Sequence[Any]


class Half(Protocol):
    @property
    def tokens(self) -> slice:
        """Of the step."""

    def receive(self) -> Gathered:
        """Waits for its exchange. Call it once, and as late as possible."""


def split_in_halves(x: Tensor, halves: Sequence[Half]) -> list[Tensor]:
    return [x[half.tokens] for half in halves]
