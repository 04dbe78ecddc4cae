"""Numbers as people read them."""

import math


def number(value: float | None) -> str:
    """Three significant figures, or the whole number from 1,000 to a million."""
    if value is None:
        return ""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "−∞"
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    mantissa, _e, exponent = (f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:.3g}").partition("e")
    return (
        f"{mantissa.rstrip('0').rstrip('.') if '.' in mantissa else mantissa}e{int(exponent)}"
        if exponent
        else mantissa
    )


def count(value: int | None) -> str:
    return "" if value is None else f"{value:,}"
