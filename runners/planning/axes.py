"""The values that a tuned option may take."""

from dataclasses import dataclass
from typing import Any

# A value for each tuned option.
Setting = dict[str, Any]


def rounded(value: float) -> float:
    """To six digits, so that the same grid point always has the same key."""
    return float(f"{value:.6g}")


@dataclass
class Axis:
    """The values of one tuned option. A range also has a `scale`, "log" or "linear", to be sampled on."""

    values: list[Any]
    scale: str | None = None
    whole: bool = False

    @classmethod
    def spanning(cls, low: float, high: float, points: int, scale: str, whole: bool = False) -> "Axis":
        ends = cls([low, high], scale, whole)
        return cls(list(dict.fromkeys(ends.at(i / (points - 1)) for i in range(points))), scale, whole)

    def at(self, u: float) -> Any:
        """The value a fraction u along the axis."""
        if self.scale is None:
            return self.values[min(int(u * len(self.values)), len(self.values) - 1)]
        low, high = self.values[0], self.values[-1]
        value = low * (high / low) ** u if self.scale == "log" else low + (high - low) * u
        return round(value) if self.whole else rounded(value)
