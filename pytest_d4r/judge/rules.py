"""What the options say about judging: one launch, and the whole run."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path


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


@dataclass(frozen=True)
class Supply:
    """An option that some launch must need."""

    key: str  # as results name it
    option: str  # as it was typed
    why_idle: str


@dataclass(frozen=True)
class Asked:
    """What a run must have done by its end. Each text is the option that asks for it."""

    anything: str = ""  # some test must use a fixture of ours
    comparison: str = ""  # some launch must be compared, if only by the user's own test
    launches: str = ""  # and a test's own calls of kernels will not do for that
    edit: str = ""  # unless the edited module served one of them
    verdicts: str = ""  # some launch must be compared by us
    gate: bool = False  # every launch that runs must get a verdict, and no test may overrule one
    compile_only: bool = False  # some module must compile, in place of any comparison
    pruning: bool = False  # every launch must run
    validation: str = ""  # some launch must run a native object
    offsets: tuple[str, ...] = ()  # options that name an argument, which some launch must have
    supplies: tuple[Supply, ...] = ()
    ini_sources: tuple[Path, ...] = ()
