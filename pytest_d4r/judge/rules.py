"""What the options say about judging one launch."""

from dataclasses import dataclass
from enum import Enum, auto


class Bless(Enum):
    NEVER = auto()
    NEW = auto()  # only launches that have no envelope
    ALWAYS = auto()


@dataclass(frozen=True)
class Rules:
    strict: bool = False
    bless: Bless = Bless.NEVER
    psnr_floor: float = 25
    is_forced: bool = False
    max_slowdown: float = 0  # 0 for no limit
    max_growth: float = 0  # likewise
