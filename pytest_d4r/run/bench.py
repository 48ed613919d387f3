"""The compilers of a compile-only run, and the evidence that they give on one module."""

from dataclasses import dataclass, replace
from functools import cached_property

from pytest_d4r.build.tools import tail
from pytest_d4r.devices.compiler.compilers import OfflineCompiler, find_compiler
from pytest_d4r.devices.compiler.compiling import CachedCompiler, Compilation
from pytest_d4r.devices.compiler.refusals import find_refusals
from pytest_d4r.errors import UsageError
from pytest_d4r.judge.evidence import Baseline, Evidence, Fault, Origin
from pytest_d4r.judge.known_failures import KnownFailures
from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.run.faults import fault_of, gist
from pytest_d4r.run.plan import Plan
from pytest_d4r.run.units import Unit
from pytest_d4r.support.digests import digest
from pytest_d4r.support.text import agreeing, counted, listing
from pytest_d4r.zluda.switches import Switches

_PLACES_SHOWN = 5
_SAME_FILE = "the baseline is this very compiler, which proves nothing: every module must compile"
_SAME_BYTES = "the two compilers are the same, byte for byte"


@dataclass(frozen=True)
class Examined:
    evidence: Evidence
    profile: str
    seconds: float = 0
    baseline_seconds: float | None = None
    notes: tuple[str, ...] = ()


class Bench:
    """The candidate's compiler and any baseline's, with one set of switches."""

    def __init__(
        self,
        plan: Plan,
        switches: Switches,
        candidate: OfflineCompiler,
        baseline: OfflineCompiler | None,
        known: KnownFailures,
    ) -> None:
        self.plan = plan
        self.switches = switches
        self.candidate = self._toolchain(candidate)
        self.baseline = self._toolchain(baseline) if baseline else None
        self._known = known

    @classmethod
    def of(cls, plan: Plan, switches: Switches, known: KnownFailures) -> "Bench":
        """With the compilers that the options name."""
        candidate = find_compiler(plan.candidate.build, "--d4r-zluda")
        baseline = find_compiler(plan.baseline.build, "--d4r-against") if plan.baseline else None
        compilers = list(filter(None, (candidate, baseline)))
        names = [name for name, _ in switches.values]
        if names and not switches.is_inherited and not any(c.mentions(names) for c in compilers):
            raise UsageError(
                f"--d4r-switches would have no effect: {candidate.path} reads none of "
                f"{listing(names)}. They are for d4r's build."
            )
        return cls(plan, switches, candidate, baseline, known)

    def _toolchain(self, compiler: OfflineCompiler) -> CachedCompiler:
        settings = self.plan.settings
        return CachedCompiler(compiler, self.switches, settings.compile_timeout, settings.cache_dir)

    def describe(self) -> list[str]:
        lines = [self.candidate.compiler.describe()]
        if self.baseline:
            lines.append(f"baseline {self.baseline.compiler.describe()}")
        if self.switches.values:
            lines.append(f"switches: {self.switches}")
        return lines

    def profile(self, target: str) -> str:
        """It is no replay's profile, so that neither takes the other's known failures."""
        effective = self.switches.effective
        return f"compile-{target}-{digest(*effective)[:8]}" if effective else f"compile-{target}"

    def examine(self, unit: Unit, target: str) -> Examined:
        profile = self.profile(target)
        evidence = Evidence(known=self._known.find(profile, unit.id), rules=self.plan.rules)
        if unit.error:
            fault = fault_of(unit.error, "compile", Origin.INPUT, [str(unit.source)])
            return Examined(replace(evidence, fault=fault), profile)
        new = self.candidate.compile(unit.module, target)
        fault_now = _fault(self.candidate, new, unit.module, Origin.CANDIDATE)
        examined = Examined(
            replace(evidence, code=new.kernels, fault=fault_now), profile, new.seconds
        )
        if not self.baseline:
            return examined
        # With one compiler, the two sides can differ only by an edited module.
        module = unit.original if unit.original and self._is_one_compiler else unit.module
        is_one_module = module.digest == unit.module.digest
        if self._is_one_file and is_one_module:
            return replace(examined, notes=(_SAME_FILE,))
        old = self.baseline.compile(module, target)
        if not old.is_repeatable:  # so it is not known what the baseline can compile
            note = f"the baseline {old.problem or old.further_problem}, so this is judged alone"
            return replace(examined, baseline_seconds=old.seconds, notes=(note,))
        baseline = Baseline(_fault(self.baseline, old, module, Origin.BASELINE), code=old.kernels)
        return replace(
            examined,
            evidence=replace(examined.evidence, baseline=baseline),
            baseline_seconds=old.seconds,
            notes=(_SAME_BYTES,) if self._is_one_compiler and is_one_module else (),
        )

    @cached_property
    def _is_one_file(self) -> bool:
        assert self.baseline
        return self.baseline.compiler.path.samefile(self.candidate.compiler.path)

    @cached_property
    def _is_one_compiler(self) -> bool:
        """As after a patch that touches only the driver."""
        assert self.baseline
        compiler = self.candidate.compiler
        is_alike = self.baseline.compiler.digest == compiler.digest and not compiler.is_script
        return is_alike or self._is_one_file


def _fault(tools: CachedCompiler, made: Compilation, module: Module, side: Origin) -> Fault | None:
    wanted = entry_names(module.ptx)
    missing = [name for name in wanted if name not in made.kernels]
    if not (made.problem or missing):
        return None
    name = tools.compiler.name
    if made.problem:
        lines = [": ".join(filter(None, (f"{name} {made.problem}", made.first_words)))]
    else:
        lines = [f"{name} ended well, and left out a kernel"]
    for refusal in find_refusals(made.log, module.ptx)[:_PLACES_SHOWN]:
        lines.append(f"at {module.origin}:{refusal.line}: {refusal.statement}")
    if made.further_problem:
        lines.append(f"without those statements, {name} {made.further_problem}")
    if made.kernels or not made.problem:
        share = f"{len(missing)} of {counted(len(wanted), 'kernel')}"
        verb = agreeing(len(missing), "is", "are")
        lines.append(f"{share} {verb} missing: {listing(missing, 8)}")
    if "\n" in made.log or (made.log and not made.problem):
        lines.append(f"The compiler's stderr:\n{tail(made.log)}")
    # With the kernels in it, a known failure does not cover the loss of another.
    kind = f"compile: {gist(lines[0], [])} (kernels {digest(*missing)[:8]})"
    return Fault(side, "\n".join(lines), kind)
