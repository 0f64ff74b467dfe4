"""Formats counts, times and sizes: the last two with three significant digits, or all the digits before the point."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def duration(ms: float) -> str:
    """In ASCII, which any console can print."""
    return _in_fitting_unit(1e3 * ms, 1000, ("us", "ms", "s"))


def byte_size(nbytes: float) -> str:
    return _in_fitting_unit(nbytes, 1024, ("B", "KB", "MB", "GB"))


def _in_fitting_unit(value: float, step: int, units: Sequence[str]) -> str:
    if value >= 999.5 and len(units) > 1:
        return _in_fitting_unit(value / step, step, units[1:])
    return f"{figure(round(value, 3))} {units[0]}"  # Rounded, so that a tiny value gets no exponent.
