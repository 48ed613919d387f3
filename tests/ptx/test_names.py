import pytest

from pytest_d4r.ptx.names import matching
from pytest_d4r.support.cxx import cxx_name

# As g++ mangles them.
ADD_1 = "_Z3addILi1EEvPi"
ADD_12 = "_Z3addILi12EEvPi"
ROWS = "_ZN2ns4rowsIfLj256ELb1EEEvPKT_PS1_"
HIDDEN = "_ZN12_GLOBAL__N_16hiddenEv"
PUT_INT = "_Z3putPi"
PUT_FLOAT = "_Z3putPKf"
VEC = "_Z3mapI5vec4uEvv"
SYMBOLS = [ADD_1, ADD_12, ROWS, HIDDEN, PUT_INT, PUT_FLOAT, VEC, "plain"]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("add<1>", [ADD_1]),
        ("add", [ADD_1, ADD_12]),
        ("add<2>", []),
        ("ns::rows<float,256, true>", [ROWS]),
        ("::ns::rows", [ROWS]),
        ("rows", []),
        ("ns", []),
        ("hidden", [HIDDEN]),
        ("put", [PUT_INT, PUT_FLOAT]),
        ("put(const float *)", [PUT_FLOAT]),
        ("map<vec4>", []),
        ("map<vec4u>", [VEC]),
        ("plain", ["plain"]),
        (PUT_INT, [PUT_INT]),
    ],
)
def test_a_name_finds_its_symbols(wanted, found):
    assert matching(wanted, SYMBOLS) == found


def test_a_symbol_gives_its_parameters():
    assert cxx_name(ROWS).parameters == ("float const*", "float*")
    assert cxx_name(HIDDEN).parameters == ()
    assert cxx_name("plain").parameters is None
