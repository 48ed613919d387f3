"""A launch's `bind` table, which gives images to texture and surface references."""

from pathlib import Path

import pytest

from pytest_d4r.errors import D4rError
from tests import samples
from tests.recipes.test_state import results

PTX = f"""{samples.HEAD} .global .texref first; .global .texref second; .global .surfref canvas;
.visible .entry k(.param .u64 passed) {{
    .reg .b64 handle; .reg .b32 x, a, b, c, t; ld.param.u64 handle, [passed]; mov.u32 x, 0;
    tex.2d.v4.u32.s32 {{a, t, t, t}}, [handle, {{x, x}}];
    tex.2d.v4.u32.s32 {{b, t, t, t}}, [first, {{x, x}}];
    tex.2d.v4.u32.s32 {{c, t, t, t}}, [second, {{x, x}}];
    mad.lo.u32 a, a, 10, b; mad.lo.u32 a, a, 10, c; sust.b.2d.b32.trap [canvas, {{x, x}}], {{a}};
    ret;
}}"""
ONE_TEXEL = 'width = 1, height = 1, channels = 1, format = "u32"'
RAW = "normalized = false, read_as_integer = true"
BOUND = {
    "second": f'{{ texture = "three", {RAW} }}',
    "first": f'{{ texture = "two", {RAW} }}',
    "canvas": '{ surface = "out" }',
}


def write(bound, argument=f'{{ texture = "one", {RAW} }}'):
    recipe = 'version = 1\nsource = "k.ptx"\n'
    for fill, name in enumerate(("out", "one", "two", "three")):
        recipe += f"images.{name} = {{ {ONE_TEXEL}, fill = {fill} }}\n"
    recipe += '[[launch]]\nkernel = "k"\ngrid = 1\nblock = 1\nreference = "r.py:digits"\n'
    recipe += f"args = [{argument}]\n"
    recipe += "".join(f"bind.{name} = {image}\n" for name, image in bound.items())
    Path("k.ptx").write_text(PTX)
    Path("r.py").write_text(
        "def digits(one, two, three):\n    return {'out': 100 * one + 10 * two + three}\n"
    )
    Path("r.toml").write_text(recipe)


def test_each_reference_gets_its_own_image_and_the_surface_is_compared():
    write(BOUND)
    assert results() == [[]]
    write(BOUND | {"first": BOUND["second"], "second": BOUND["first"]})
    ((differing,),) = results()
    assert "out" in differing


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frist": BOUND["first"]}, r"bind\.frist.*no such \.texref\. Did you mean 'first'"),
        ({"canvas": BOUND["first"]}, r"bind\.canvas.*no such \.texref"),
        ({"first": "3"}, r"bind\.first.*takes \{ texture"),
        ({"other": BOUND["canvas"]}, r"bind\.other.*already has out as a surface"),
    ],
)
def test_a_wrong_binding_is_refused_with_its_place(changes, message):
    write(BOUND | changes)
    with pytest.raises(D4rError, match=message):
        results()


def test_a_surface_cannot_be_both_passed_and_bound():
    write(BOUND, argument=BOUND["canvas"])
    with pytest.raises(D4rError, match="already has out as a surface"):
        results()


def test_a_reference_that_is_left_out_fails_the_launch():
    write({"first": BOUND["first"], "canvas": BOUND["canvas"]})
    Path("r.py").write_text("def digits():\n    return {'out': 0}\n")
    with pytest.raises(D4rError, match="binds no image to second"):
        results()
