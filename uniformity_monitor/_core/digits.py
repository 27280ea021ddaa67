"""Numbers with as many digits as a reader needs."""


def in_digits(value: float, digits: int = 3) -> str:
    """Format a number with so many significant digits, or as a whole number if it is large."""
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.{digits}g}"


def rounded(value: float) -> float:
    """Round to two significant digits."""
    return float(f"{value:.2g}")
