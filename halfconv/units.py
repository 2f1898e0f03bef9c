"""Figures with their units, as people read them."""

_PREFIXES = ((1, ""), (1e-3, "m"), (1e-6, "u"))


def quantity(value: float | None, unit: str) -> str:
    if value is None:
        return "unknown"
    scale, prefix = next((pair for pair in _PREFIXES if value >= pair[0]), _PREFIXES[-1])
    value /= scale
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {prefix}{unit}"
