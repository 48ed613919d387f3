import pytest

from pytest_d4r.errors import InputError
from pytest_d4r.judge.known_failures import parse_entry
from pytest_d4r.support.schema import Place


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({"verdict": "Regressed"}, "verdict: unknown value 'Regressed'. Did you mean 'regressed'"),
        ({}, "verdict: missing"),
        ({"verdict": "error"}, "count: unknown key"),
    ],
)
def test_a_wrong_verdict_is_named_before_the_limits_beside_it(entry, problem):
    with pytest.raises(InputError, match=problem):
        parse_entry(entry | {"count": 1}, Place("known.toml"))
