"""Replays launches as they are and as a texture recipe rewrites them."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_d4r.build.texture.builder import rewrite_all
from pytest_d4r.build.texture.recipe import TextureRecipe, link
from pytest_d4r.judge.evidence import Evidence
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.judge.outputs import output_results
from pytest_d4r.judge.words import Outcome, State
from pytest_d4r.report.text import output_summary
from pytest_d4r.run.replay import replay
from pytest_d4r.run.session import Session
from pytest_d4r.sources.capture.recording import with_expected


def check_rewrites(recipe: TextureRecipe, session: Session) -> Iterator[tuple[bool, str]]:
    """Yields whether all is well, and a line."""
    device = session.candidate()
    for kernel, (entry, rewritten) in rewrite_all(recipe).items():
        for line in rewritten.describe():
            yield True, f"{kernel}: {line}"
        linked = link(rewritten.edited, entry.ptx_helpers)
        is_checked = False
        for case in (case for case in session.plan.cases if case.kernel == kernel):
            launch = replace(case.load(device), module=rewritten.original)
            launch = with_expected(launch, device.run(launch))
            comparison = replay(replace(launch, module=linked), device).comparison
            verdict = outcome(Evidence(comparison))
            is_checked |= verdict.outcome is not Outcome.SKIP
            # A rewrite must keep every bit, whatever tolerance the capture declares.
            is_exact = verdict.state in (State.IDENTICAL, State.EMPTY)
            lines = [f"{case.id}: {verdict.state if is_exact else 'differs'} on {device.name}"]
            for output in output_results(comparison):
                lines += [f"  {output.title}: {line}" for line in output_summary(output)]
            yield is_exact, "\n".join(lines)
        if not is_checked:
            line = (
                f"{kernel}: no launch that writes anything was found, so its rewrite is unchecked"
            )
            yield False, line
