"""Options that only some launches need, so that only a run of them all shows one to be idle."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_d4r.errors import UsageError
from pytest_d4r.judge.rules import Supply
from pytest_d4r.run.options import OPTIONS, Options

if TYPE_CHECKING:
    from pytest_d4r.model import Launch
    from pytest_d4r.run.cases import Inputs

COMPILER_OPTIONS = ("compiler", "arch", "ptx_version")
_REPLAY_OPTIONS = (
    *("rocm", "cache_home", "jobs", "timeout", "tex", "zero_stand_ins", "pad", "ignore"),
    *("work", "snapshots", "strict", "repeat", "races", "time"),
)
_NO_SOURCE = "no launch is compiled from C++"
_WHY_IDLE = {
    "zero_stand_ins": "no launch lacks an image",
    "pad": "no launch has an arena",
    "modules": "it defines no kernel of a capture's launch",
    "dll": "it defines no kernel of a capture's launch, and only ZLUDA precompiles",
    "compiler": _NO_SOURCE,
    "arch": _NO_SOURCE,
}
_NO_FACT = "none of its tables matches a launch"


def asked_supplies(
    settings: Options,
    typed: Collection[str],
    typed_facts: Collection[Path],
    prefix: str = "--d4r-",
) -> tuple[Supply, ...]:
    """`typed` names the options on the command line. The ini file's may serve other runs."""
    supplies = [
        Supply(name, option=prefix + OPTIONS[name].dashed, why_idle=why)
        for name, why in _WHY_IDLE.items()
        if name in typed and getattr(settings, name)
    ]
    supplies += [
        Supply(_facts_key(settings, path), option=f"{prefix}facts={path}", why_idle=_NO_FACT)
        for path in dict.fromkeys(typed_facts)
    ]
    return tuple(supplies)


def asked_offsets(ignores: Iterable[str], textures: Iterable[str]) -> tuple[str, ...]:
    """A texture's is without its file, whose path may be another on the machine of each shard."""
    return (
        *(f"--d4r-ignore={text}" for text in ignores),
        *(f"--d4r-tex={text.partition('=')[0]}" for text in textures),
    )


def refuse_replay_options(
    typed: Iterable[str], typed_facts: Collection[Path], prefix: str = "--d4r-"
) -> None:
    """For a compile-only run."""
    from pytest_d4r.support.tables import Table

    idle = [prefix + OPTIONS[name].dashed for name in typed if name in _REPLAY_OPTIONS]
    if typed_facts and not any("modules" in Table.read(path) for path in typed_facts):
        idle.append(f"{prefix}facts, which names no `modules`,")
    if idle:
        raise UsageError(f"{idle[0]} has no effect with {prefix}compile-only")


def refuse_compiler_options(
    settings: Options, typed: Collection[str], prefix: str = "--d4r-"
) -> None:
    """For a run that has no sources but those that `settings` name."""
    if settings.recipe or settings.compiles_a_side:
        return
    for name in COMPILER_OPTIONS:
        if name in typed:
            option = prefix + OPTIONS[name].dashed
            raise UsageError(f"{option} has no effect without a recipe to compile")


def used_supplies(inputs: "Inputs", launch: "Launch") -> Iterator[str]:
    """The keys of those that show in the launch. Its case knows of the others."""
    from pytest_d4r.sources.capture.reader import has_stand_ins

    settings = inputs.settings
    if settings.zero_stand_ins and has_stand_ins(launch):
        yield "zero_stand_ins"
    if settings.pad and launch.arena:
        yield "pad"
    if settings.compiles_a_side:
        yield from ("compiler", "arch")
    for path in settings.facts:
        if inputs.fact_files[path].bear_on(launch.kernel, launch.sequence):
            yield _facts_key(settings, path)


def _facts_key(settings: Options, path: Path) -> str:
    """Not its path, which may be another on the machine of each shard."""
    return f"facts {settings.facts.index(path)}"
