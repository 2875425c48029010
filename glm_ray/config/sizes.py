"""Counts as people write them: 131072, 128K or auto."""

import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator

# vLLM's, and the two of SGLang's that it lacks.
_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "Ki": 2**10, "Mi": 2**20}


def _size_or_auto(value: Any) -> int | None:
    if value is None or value == "auto":
        return None
    if match := re.fullmatch(r"(\d+|\d+\.\d+(?=\D))([km]?|[KM]i?)", str(value).strip()):
        size = Fraction(match[1]) * _MULTIPLIERS[match[2]]
        if size >= 1 and size.denominator == 1:
            return int(size)
    raise ValueError(f"should be a whole number above zero, or auto, not {value!r}")


Size = Annotated[int | None, BeforeValidator(_size_or_auto)]  # None stands for auto
