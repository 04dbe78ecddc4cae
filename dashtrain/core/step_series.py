"""The series that dashtrain measures at every step. They belong to the family "rate" of `Points`."""

import math

GRADIENT_NORM = "gradient_norm"
CLIPPED = "clipped"
TOKENS_PER_SECOND = "tokens_per_second"
STEP_SERIES = (CLIPPED, GRADIENT_NORM, TOKENS_PER_SECOND)

# A server refuses a whole batch if a value of this family is not finite, or is this large.
_MAX_SAMPLE = 1e100
# No norm is negative. So in a record, these numbers stand for the norms that a server would refuse.
_NAN_CODE = -1.0
_INFINITY_CODE = -2.0
_NORM_BY_CODE = {_NAN_CODE: math.nan, _INFINITY_CODE: math.inf}


def encode_values(family: str, name: str, values: list[float]) -> list[float]:
    """Return the values of any series in the form in which a record holds them."""
    if not _is_gradient_norm(family, name):
        return values
    return [norm if norm < _MAX_SAMPLE else _encode_refused_norm(norm) for norm in values]


def decode_values(family: str, name: str, values: list[float]) -> list[float]:
    """Return the true values of a record of any series."""
    if not _is_gradient_norm(family, name):
        return values
    return list(map(_NORM_BY_CODE.get, values, values))


def _is_gradient_norm(family: str, name: str) -> bool:
    return family == "rate" and name == GRADIENT_NORM


def _encode_refused_norm(norm: float) -> float:
    return _NAN_CODE if math.isnan(norm) else _INFINITY_CODE
