"""Tables of what an update did to envelopes, and of kernel times."""

from collections.abc import Sequence

from pytest_d4r.judge.result import Result

LIMIT_COLUMNS = ("envelope of", "output", "limit", "old", "new")
TIME_COLUMNS = ("launch", "least ms", "median ms")


def limit_rows(results: Sequence[Result]) -> list[tuple[str, ...]]:
    return [(result.id, *change) for result in results for change in result.limits]


def time_rows(results: Sequence[Result], *, with_profile: bool) -> list[tuple[str, ...]]:
    """The slowest first."""
    timed = [(each.median_kernel_seconds, each) for each in results if each.median_kernel_seconds]
    return [
        (
            f"{result.id} on {result.profile}" if with_profile else result.id,
            f"{result.kernel_seconds * 1e3:.3f}",
            f"{median * 1e3:.3f}",
        )
        for median, result in sorted(timed, key=lambda pair: -pair[0])
    ]
