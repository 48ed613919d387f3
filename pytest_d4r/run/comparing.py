"""Judges folder B's outputs against folder A's, as a replay's are judged against a capture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_d4r.errors import D4rError, UnprovenError, UsageError
from pytest_d4r.judge.conclude import Ending, conclude
from pytest_d4r.judge.evidence import Evidence, Origin
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.judge.outputs import compare, output_results
from pytest_d4r.judge.parts import Produced
from pytest_d4r.judge.result import Result
from pytest_d4r.judge.rules import Asked
from pytest_d4r.model import Launch
from pytest_d4r.report.documents import Report
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.run.faults import fault_of
from pytest_d4r.run.replay import Replay
from pytest_d4r.run.rerun import portable_command
from pytest_d4r.run.results import offset_options, with_verdict
from pytest_d4r.run.selection import by_kernel
from pytest_d4r.run.session import Session
from pytest_d4r.run.supplies import asked_supplies, used_supplies
from pytest_d4r.sources.stored.pairing import paired, with_frames_of
from pytest_d4r.sources.stored.reading import Stored, stored_launches, unread_names
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.text import agreeing, listing

USUAL_PROFILE = "stored"
_NO_REPLAY = "nothing was replayed: both sides' outputs were read from their files"


@dataclass(frozen=True)
class Question:
    first: Path  # A, which holds what is expected
    second: Path
    profile: str = USUAL_PROFILE


class Comparer:
    def __init__(self, session: Session, question: Question) -> None:
        self.gallery = Gallery()
        self._session = session
        self._question = question

    def report(self) -> Report:
        plan = self._session.plan
        results = [self._judge(first, second) for first, second in self._pairs()]
        offsets = tuple(f"--d4r-ignore={text}" for text in plan.settings.ignore)
        supplies = asked_supplies(plan.settings, (), plan.settings.facts, prefix="--")
        asked = Asked(comparison="d4r compare", offsets=offsets, supplies=supplies)
        ending = Ending(selected=len(results), is_narrowed=bool(plan.narrowing))
        conclusion = conclude(asked, results, ending)
        return Report(
            results=results,
            devices=[f"A, expected: {self._question.first}", f"B: {self._question.second}"],
            exit_status=conclusion.status,
            is_complete=True,
            problems=conclusion.problems,
            remarks=(_NO_REPLAY, *self._unread(), *conclusion.remarks),
        )

    def _unread(self) -> Iterator[str]:
        for side in (self._question.first, self._question.second):
            if names := unread_names(side):
                yield f"not compared, as no output has such a name, in {side}: {listing(names, 8)}"

    def _pairs(self) -> list[tuple[Stored | None, Stored | None]]:
        plan = self._session.plan
        question = self._question
        firsts = stored_launches(question.first, plan.inputs)
        seconds = stored_launches(question.second, plan.inputs)
        if question.first.samefile(question.second):
            raise UsageError(f"A and B are both {question.first}, which proves nothing")
        firsts = with_frames_of(firsts, seconds)
        seconds = with_frames_of(seconds, firsts)
        selected = self._select([*firsts, *seconds])
        if any(not each.kernel for each in seconds):
            chosen = [each for each in firsts if each in selected]
            if len(chosen) != 1 or len(seconds) != 1:
                raise UsageError(
                    f"{question.second} holds the outputs of one launch, and {len(chosen)} of "
                    f"{question.first} {agreeing(len(chosen), 'is', 'are')} selected. "
                    "Choose it with --kernel and --frame."
                )
            return [(chosen[0], seconds[0])]
        twins = {each.key: each for each in seconds if each in selected}
        pairs: list[tuple[Stored | None, Stored | None]] = [
            (each, twins.pop(each.key, None)) for each in firsts if each in selected
        ]
        return [*pairs, *((None, each) for each in twins.values())]

    def _select(self, launches: list[Stored]) -> set[Stored]:
        narrowing = self._session.plan.narrowing
        chosen = by_kernel(launches, narrowing.kernels)
        return {each for each in chosen if not narrowing.frames or each.frame in narrowing.frames}

    def _judge(self, first: Stored | None, second: Stored | None) -> Result:
        session = self._session
        named = first or second
        assert named
        result = self._unjudged(named, self._question.first if first else self._question.second)
        known = session.known_failures.find(result.profile, result.id)
        evidence = Evidence(known=known, rules=session.plan.rules)
        try:
            if not (first and second):
                raise UnprovenError(f"only {'A' if first else 'B'} holds this launch")
            launch = self._launch(first)
            replayed = _as_replay(launch, second)
            envelope = session.envelopes.find(launch, result.profile)
        except D4rError as error:
            evidence = replace(evidence, fault=fault_of(error, "input", Origin.INPUT))
            verdict = outcome(evidence)
            return replace(with_verdict(result, evidence, verdict), outcome=verdict.outcome.value)
        evidence = replace(evidence, comparison=replayed.comparison, envelope=envelope)
        verdict = outcome(evidence)
        if verdict.blessed:
            session.envelopes.write(
                *session.envelopes.revised(launch, result.profile, verdict.blessed)
            )
        result = replace(
            result,
            outcome=verdict.outcome.value,
            notes=replayed.notes,
            outputs=output_results(replayed.comparison),
            offsets=offset_options(launch, session.plan.settings),
            supplies=tuple(used_supplies(session.plan.inputs, launch)),
        )
        result = with_verdict(result, evidence, verdict)
        if result.outputs and session.plan.settings.html:
            from pytest_d4r.report.pictures import pictures

            self.gallery.add(result, pictures({"candidate": replayed}))
        return result

    def _launch(self, stored: Stored) -> Launch:
        """With the types, tolerances and ignores that a replay of it would have."""
        held = stored.read()
        if held.bare_surfaces:
            raise UnprovenError(
                "A's files do not give its surfaces' shapes. Name the capture as A."
            )
        inputs = self._session.plan.inputs
        launch = replace(held.launch, kernel=stored.kernel or "outputs", sequence=stored.sequence)
        return inputs.finish(launch, inputs.facts(launch.kernel, launch.sequence, stored.facts))

    def _unjudged(self, stored: Stored, source: Path) -> Result:
        question = self._question
        settings = self._session.plan.settings
        name = f"{safe_name(source.name)}-{safe_name(stored.id, 400)}"
        words = ["d4r", "compare", str(question.first), str(question.second)]
        if stored.kernel:
            words += [f"--kernel={stored.kernel}", f"--frame={stored.frame}"]
        if question.profile != USUAL_PROFILE:
            words.append(f"--profile={question.profile}")
        return Result(
            id=name,
            source=str(source),
            kernel=stored.kernel,
            sequence=stored.sequence,
            profile=question.profile,
            rerun=portable_command(words + settings.arguments("--"), settings.root),
            test=name,
        )


def _as_replay(launch: Launch, second: Stored) -> Replay:
    compared, outputs = paired(launch, second.read())
    # With the same data for a second fill, every texel counts as written.
    produced = Produced(outputs, lambda: outputs)
    comparison = compare(compared, produced)
    return Replay(compared, produced, comparison, 0, launch.notes + comparison.ignored)
