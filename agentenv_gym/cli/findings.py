"""What `doctor` reports."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Finding:
    """What this host has, what that costs, and the command that mends it."""

    name: str
    status: Status
    found: str
    cost: str = ""
    fix: str = ""
