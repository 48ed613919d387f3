"""Joins the JSON reports of a run's shards into the report that one run would have given."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_d4r.errors import InputError
from pytest_d4r.judge.conclude import Ending, conclude
from pytest_d4r.judge.ranking import worst_first
from pytest_d4r.judge.result import Result, in_order
from pytest_d4r.judge.rules import Asked, Supply
from pytest_d4r.report.documents import JSON_VERSION, Report, ShardFacts
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.support import limits
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import listing

_MAY_BE_INFINITE = ("max_abs", "max_ulp", "psnr")


@dataclass(frozen=True)
class _Shard:
    path: Path
    facts: ShardFacts
    results: list[Result]
    devices: Sequence[str]
    pictures: Any


def merge(paths: Sequence[Path]) -> tuple[Report, Gallery]:
    """A shard that is missing, repeated or from another run fails the whole."""
    shards = sorted(map(_read, paths), key=lambda shard: shard.facts.number)
    results = in_order(result for shard in shards for result in shard.results)
    ending = _joined([shard.facts.ending for shard in shards])
    ending = replace(ending, troubles=(*_mismatches(shards), *ending.troubles))
    asked = shards[0].facts.asked
    conclusion = conclude(asked, results, ending)
    report = Report(
        results=results,
        devices=list(dict.fromkeys(line for shard in shards for line in shard.devices)),
        exit_status=conclusion.status,
        is_complete=ending.is_complete,
        problems=conclusion.problems,
        remarks=conclusion.remarks,
        is_compile_only=asked.compile_only,
    )
    return report, Gallery.from_plain(results, *(shard.pictures for shard in shards))


def _mismatches(shards: list[_Shard]) -> Iterator[str]:
    # A shard that ran nothing could not tell which run it belongs to, and has failed by itself.
    first = next((shard for shard in shards if shard.facts.run), shards[0])
    count = first.facts.count
    for shard in shards:
        if shard.facts.count != count or shard.facts.run not in ("", first.facts.run):
            yield (
                f"{shard.path} is from another run than {first.path}: its launches, its builds, "
                "its options or its number of shards differ"
            )
        elif not shard.results:
            yield f"{shard.path} holds no result: its shard ran none of its launches"
    given = Counter(shard.facts.number for shard in shards)
    if missing := [f"{number}/{count}" for number in range(1, count + 1) if number not in given]:
        yield f"these shards are missing: {listing(missing)}"
    if repeated := [f"{number}/{count}" for number, times in given.items() if times > 1]:
        yield f"these shards are given more than once: {listing(repeated)}"


def _joined(endings: list[Ending]) -> Ending:
    return Ending(
        status=max(each.status for each in endings),
        is_complete=all(each.is_complete for each in endings),
        used_fixtures=any(each.used_fixtures for each in endings),
        selected=sum(each.selected for each in endings),
        is_narrowed=any(each.is_narrowed for each in endings),
        usage_error=next(filter(None, (each.usage_error for each in endings)), ""),
        troubles=tuple(dict.fromkeys(line for each in endings for line in each.troubles)),
    )


def read_report(path: Path) -> Table:
    root = Table.read_json(path, "is not a report from --d4r-json: {}", limits.ALLOCATION_BYTES)
    root.check_version(JSON_VERSION)
    return root


def _read(path: Path) -> _Shard:
    root = read_report(path)
    if not root.data.get("shard"):
        if not root.flag("complete", True):
            raise InputError(f"{path} is from a run that did not end. Run its shard again.")
        raise InputError(f"{path} is not from a run with --d4r-shard, or is from release 0.1.0")
    try:
        return _Shard(
            path=path,
            facts=_facts(root.table("shard")),
            results=[_result(each) for each in root.value("results")],
            devices=root.texts("devices"),
            pictures=root.value("pictures"),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Run its shard again.") from None


def _facts(table: Table) -> ShardFacts:
    asked = dict(table.table("asked").data)
    asked["ini_sources"] = tuple(map(Path, asked["ini_sources"]))
    asked["supplies"] = tuple(Supply(**each) for each in asked.get("supplies", ()))
    return ShardFacts(
        run=table.text("run"),
        number=table.integer("number", least=1),
        count=table.integer("count", least=1, most=10**6),
        asked=Asked(**asked),
        ending=Ending(**table.table("ending").data),
    )


def _result(plain: dict[str, Any]) -> Result:
    for output in (*plain["outputs"], *plain["baseline_outputs"]):
        for name in _MAY_BE_INFINITE:
            if isinstance(output[name], str):
                output[name] = float(output[name])
    result = Result.from_plain(plain)
    worst_first(result)  # raises on a word that is no verdict
    return result
