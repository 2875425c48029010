"""Integer arithmetic that Python has no operator for."""


def cdiv(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple
