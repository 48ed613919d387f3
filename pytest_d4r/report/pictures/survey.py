"""One pass over an output, which counts its differences and finds those worth showing."""

from collections.abc import Callable

import numpy as np

from pytest_d4r.model import Array
from pytest_d4r.report.pictures.subject import CANDIDATE, Kind, Move, PictureSubject

LISTED_OF_A_KIND = 1024
_PIECE = 1 << 18  # elements whose temporaries stay in cache
_LOG_SPAN = 4096  # more than the logarithms of all float64 values cover


class ErrorSurvey:
    """The output is cut into cells, and `cell_of` gives the cell of each of some elements."""

    def __init__(
        self,
        subject: PictureSubject,
        cell_of: Callable[[Array], Array],
        cell_count: int,
        *,
        channels: int = 1,
        span: range | None = None,
    ) -> None:
        self._subject = subject
        self._cell_of = cell_of
        self._channels = channels
        names = list(subject.sides)
        # By side: how many elements there are of each kind, and each cell's worst element or -1.
        self.kind_counts = {name: np.zeros(len(Kind), np.int64) for name in names}
        self.worst = {name: np.full(cell_count, -1, np.int64) for name in names}
        self._worst_scores = {name: np.zeros(cell_count) for name in names}
        # By side, and by move: how many such elements each channel of each cell has.
        if subject.other:
            names += [move.name.lower() for move in Move if move]
        self.cell_counts = {name: np.zeros(cell_count * channels, np.int64) for name in names}
        # By move and kind together: the indexes of the worst elements, and their sizes.
        self._listed: dict[int, tuple[Array, Array]] = {}
        self.differing = 0
        self.first = -1
        self.last = -1

        span = span or range(subject.expected.size)
        for start in range(span.start, span.stop, _PIECE):
            indexes = subject.differing(slice(start, min(start + _PIECE, span.stop)))
            if indexes.size:
                self._take(indexes)

    @property
    def listed(self) -> Array:
        """The worst few of each kind, so that no kind hides another. The worst come first."""
        ordered = [np.empty(0, np.int64)]
        for group in sorted(self._listed, reverse=True):
            indexes, sizes = self._listed[group]
            ordered.append(indexes[np.argsort(-sizes, kind="stable")])
        return np.concatenate(ordered)

    @property
    def worst_of_cells(self) -> Array:
        """Of all sides together."""
        indexes = np.concatenate(list(self.worst.values()))
        found: Array = indexes[indexes >= 0]
        return found

    def _take(self, indexes: Array) -> None:
        subject = self._subject
        if not self.differing:
            self.first = int(indexes[0])
        self.last = int(indexes[-1])
        self.differing += indexes.size
        cells = self._cell_of(indexes)
        slots = cells * self._channels + indexes % self._channels
        kinds = {}
        errors = {}
        for name in subject.sides:
            kinds[name] = subject.kinds(name, indexes)
            errors[name] = subject.errors(name, indexes)
            self.kind_counts[name] += np.bincount(kinds[name], minlength=len(Kind))
            self._count(name, slots[kinds[name] != Kind.SAME])
            self._keep_worst(name, indexes, cells, _scores(kinds[name], errors[name]))
        moves = subject.moves(indexes)
        sizes = errors[CANDIDATE]
        if subject.other:
            for move in filter(None, Move):
                self._count(move.name.lower(), slots[moves == move])
            sizes = np.where(moves == Move.NONE, sizes, np.abs(sizes - errors[subject.other]))
        groups = moves * len(Kind) + kinds[CANDIDATE]
        for group in np.flatnonzero(np.bincount(groups)):
            is_member = groups == group
            self._list(int(group), indexes[is_member], sizes[is_member])

    def _count(self, name: str, slots: Array) -> None:
        if slots.size:
            counts = np.bincount(slots)
            self.cell_counts[name][: counts.size] += counts

    def _keep_worst(self, name: str, indexes: Array, cells: Array, scores: Array) -> None:
        best = self._worst_scores[name]
        beats = np.flatnonzero(scores > best[cells])
        np.maximum.at(best, cells[beats], scores[beats])
        winners = beats[scores[beats] == best[cells[beats]]]
        winners = winners[::-1]  # the last assignment holds, and the first of equals should
        self.worst[name][cells[winners]] = indexes[winners]

    def _list(self, group: int, indexes: Array, sizes: Array) -> None:
        if group in self._listed:
            earlier_indexes, earlier_sizes = self._listed[group]
            indexes = np.concatenate([earlier_indexes, indexes])
            sizes = np.concatenate([earlier_sizes, sizes])
        if indexes.size > LISTED_OF_A_KIND:
            least = np.partition(sizes, -LISTED_OF_A_KIND)[-LISTED_OF_A_KIND]
            is_kept = sizes > least
            room = LISTED_OF_A_KIND - np.count_nonzero(is_kept)
            is_kept[np.flatnonzero(sizes == least)[:room]] = True
            indexes = indexes[is_kept]
            sizes = sizes[is_kept]
        self._listed[group] = (indexes, sizes)


def _scores(kinds: Array, errors: Array) -> Array:
    """Numbers that sort by kind, and then by error. An element that is the same has at most 0."""
    logarithms = np.log2(np.maximum(errors, np.finfo(np.float64).smallest_subnormal))
    scores: Array = kinds * np.float64(_LOG_SPAN) + logarithms
    return scores
