"""The options of the newest open call of `enable`."""

from __future__ import annotations

from typing import Any, NamedTuple


class Settings(NamedTuple):
    precision: str = "strict"
    reproducible: bool = False
    everything: bool = False

    @property
    def keywords(self) -> dict[str, Any]:
        return {"precision": self.precision, "reproducible": self.reproducible}

    @property
    def permits_fewer(self) -> bool:
        return self.precision == "fast" and not self.reproducible


current = Settings()
"""It outlasts `disable`, for the products that are then under way."""
