"""How much time tuning a kernel could still save."""

_UNTIMED = 3.0  # A default's usual distance from the floor.
_DOUBT = 0.03  # The floor is an estimate, so a kernel that seems to be on it keeps a little at stake.


def stake_us(floor: float, best: float | None, count: int) -> float:
    time = _UNTIMED * floor if best is None else best
    return count * max(time - floor, _DOUBT * time)
