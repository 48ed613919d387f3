"""Variables, pointers in buffers and deep images, carried from one launch to the next."""

import shutil
from pathlib import Path

import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import InputError, UnprovenError
from pytest_d4r.judge.outputs import compare
from pytest_d4r.judge.parts import Produced
from pytest_d4r.run.cases import Inputs
from pytest_d4r.run.options import Options
from pytest_d4r.sources.capture.folder import Capture
from tests import samples
from tests.helpers import d4r, edit

KERNELS = {
    "count": "ld.global.u32 r, [total]; ld.const.u32 s, [step]; add.u32 r, r, s;"
    "st.global.u32 [total], r; st.global.u32 [a], r;",
    "link": "add.u64 b, b, 4; st.global.u64 [a], b;",
    "follow": "ld.global.u64 a, [a]; ld.global.u32 r, [a]; st.global.u32 [b], r;",
    "hide": "st.global.u64 [hidden], a;",
    "seek": "ld.global.u64 b, [hidden]; ld.global.u32 r, [b]; st.global.u32 [a], r;",
    "lift": "mov.u32 s, 1; tex.3d.v4.u32.s32 {r, t, t, t}, [a, {s, s, s, s}];"
    "mov.u32 t, 0; sust.b.a2d.b32.trap [b, {s, t, s, s}], {r};",
    "fetch": "mov.u32 s, 1; tex.1d.v4.u32.s32 {r, t, t, t}, [a, {s}]; st.global.u32 [b], r;",
}
PTX = (
    f"{samples.HEAD}.global .u32 total = 5;\n.const .u32 step = 1;\n.global .u64 hidden;\n"
    + "".join(
        f""".visible .entry {name}(.param .u64 first, .param .u64 second) {{
    .reg .b64 a, b; .reg .b32 r, s, t; ld.param.u64 a, [first]; ld.param.u64 b, [second];
    {body} ret; }}\n"""
        for name, body in KERNELS.items()
    )
)
BUFFERS = """buffers.x = { type = "u32", shape = 2, fill = [11, 22] }
buffers.y = { type = "u32", shape = 1 }
"""
TABLE = 'buffers.table = { type = "u64", shape = 1 }\n'
DECLARED = 'variables.total.type = "u32"\nvariables.step = { type = "u32", fill = 10 }\n'


def write(head, *launches):
    """Each launch is a kernel, its arguments, and what its reference returns (None: unchecked)."""
    recipe = f'version = 1\nsource = "k.ptx"\n{BUFFERS}{head}\n'
    references = "import numpy as np\n"
    for number, (kernel, args, returned) in enumerate(launches):
        recipe += f'[[launch]]\nkernel = "{kernel}"\ngrid = 1\nblock = 1\nargs = [{args}]\n'
        recipe += f'reference = "r.py:f{number}"\n' if returned else "check = false\n"
        references += f"def f{number}(addresses, **given):\n    return {returned}\n"
    Path("k.ptx").write_text(PTX)
    Path("r.py").write_text(references)
    Path("r.toml").write_text(recipe)


def differing(launch):
    produced = Produced(CpuDevice().run(launch), lambda: CpuDevice().run(launch, surface_fill=0xA5))
    return [each.part.title for each in compare(launch, produced).differences]


def results(recipe="r.toml"):
    return list(map(differing, samples.recipe_launches(recipe)))


def test_a_declared_variable_is_set_checked_and_carried():
    counted = "{'y': given['total'] + 10, 'total': given['total'] + given['step']}"
    write(DECLARED, ("count", '"y", 0', counted), ("count", '"y", 0', "{'y': 25, 'total': 26}"))
    assert results() == [[], ["allocation 1 (the variable total, u32)"]]


@pytest.mark.parametrize("first", [None, "{'y': 6}"])
def test_an_undeclared_variable_is_carried(first):
    write("", ("count", '"y", 0', first), *(("count", '"y", 0', {"y": n}) for n in (7, 8)))
    assert not any(results())


@pytest.mark.parametrize("first", [None, "{'table': addresses['x'] + 4}"])
def test_a_pointer_that_one_launch_stores_is_followed_by_the_next(first):
    write(TABLE, ("link", '"table", "x"', first), ("follow", '"table", "y"', {"y": 22}))
    assert not any(results())


def test_a_wrong_pointer_differs():
    write(TABLE, ("link", '"table", "x"', "{'table': addresses['x']}"))
    assert results() == [["allocation 0 (table, the arena, u64)"]]


def test_a_pointer_in_an_undeclared_variable_is_followed():
    write("", ("hide", '"x + 4", 0', None), ("seek", '"y", 0', {"y": 22}))
    assert results() == [[]]


def test_a_buffer_starts_with_pointers():
    table = 'buffers.table = { type = "u8", shape = 8, pointers.0 = "x + 4" }'
    write(table, ("follow", '"table", "y"', "{'y': given['x'][1]}"))
    assert results() == [[]]


IMAGES = """
images.volume = { width = 2, height = 2, depth = 3, channels = 1, format = "u32", fill.range = [0, 1] }
images.stack = { width = 3, height = 2, layers = 2, channels = 1, format = "u32", fill = 9 }
images.line = { width = 2, channels = 1, format = "u32", over = "x" }
"""  # noqa: E501
READ = "normalized = false, read_as_integer = true"
LIFT = (
    "lift",
    f'{{ texture = "volume", {READ} }}, {{ surface = "stack" }}',
    "{'stack': np.where(np.arange(12) == 9, given['volume'][1, 1, 1, 0], 9)}",
)


def test_images_have_depth_layers_or_a_buffers_texels():
    write(IMAGES, LIFT, ("fetch", f'{{ texture = "line", {READ} }}, "y"', {"y": 22}))
    assert results() == [[], []]


def test_a_recording_replays_serves_as_expect_and_is_recorded_again():
    write(
        DECLARED + TABLE + IMAGES,
        ("link", '"table", "x"', "0"),
        ("follow", '"table", "y"', "0"),
        ("count", '"y", 0', "0"),
        LIFT,
    )
    d4r("record", "r.toml", "first", "--device=cpu").expect(0)
    d4r("record", "first", "second", "--device=cpu", "--pack").expect(0)
    shutil.rmtree("first")
    capture = Capture(Path("second"))
    launches = [Inputs(Options()).load(capture, entry) for entry in capture.entries]
    assert [differing(each) for each in launches] == [[]] * 4
    assert launches[1].allocations[1].expected.array.view("u4").tolist() == [22]
    recipe = Path("r.toml")
    lines = [line for line in recipe.read_text().splitlines() if "reference" not in line]
    recipe.write_text("\n".join(['expect = "second"', *lines]))
    assert results() == [[]] * 4
    edit(Path("k.ptx"), "st.global.u32 [total], r;", "")
    assert results() == [[], [], ["allocation 1 (the variable total, u32)"], []]


@pytest.mark.parametrize(
    ("head", "words"),
    [
        ('variables.totl.type = "u32"', "variables.totl: .* Did you mean 'total'"),
        ('variables.total.type = "u64"', "gives 8 bytes, and total has 4"),
        ('variables.x.type = "u32"', "buffers.x has this name too"),
        ('buffers.t = { type = "u8", shape = 8, pointers.8 = "x" }', "outside the 8 bytes of t"),
        ('buffers.t = { type = "u8", shape = 16, pointers.4 = "x" }', "a multiple of 8"),
        ('buffers.t = { type = "u8", shape = 8, pointers.0 = "z" }', "there is no buffer 'z'"),
        ('images.i = { width = 2, height = 3, cube = true, format = "u8" }', "cannot have 6"),
        ('images.i = { width = 2, depth = 3, format = "u8" }', "images.i: `height` is missing"),
    ],
)
def test_mistakes_are_named(head, words):
    write(head, ("count", '"y", 0', {"y": 6}))
    with pytest.raises(InputError, match=words):
        results()


@pytest.mark.parametrize(
    ("launch", "old", "new"),
    [
        (LIFT, "[a, {s, s, s, s}]", "[a, {s, t, s, s}]"),
        (("fetch", f'{{ texture = "line", {READ} }}, "y"', "0"), "[a, {s}]", "[a, {t}]"),
        (("count", '"y", 0', "0"), "add.u32 r, r, s", "sub.u32 r, r, s"),
        (("follow", '"table", "y"', "0"), "st.global.u32 [b], r", "st.global.u32 [b], 3"),
    ],
)
def test_bisection_finds_an_edit_in_a_wider_launch(launch, old, new):
    table = 'buffers.table = { type = "u64", shape = 1, pointers.0 = "x" }\n'
    write(DECLARED + table + IMAGES, launch)
    d4r("record", "r.toml", "out", "--device=cpu").expect(0)
    start = PTX.index(f".entry {launch[0]}(")
    Path("bad.ptx").write_text(PTX[:start] + PTX[start:].replace(old, new, 1))
    words = "bisect", "instruction", "--capture=out", "--good=cpu", "--bad=bad.ptx", "--json"
    found = d4r(*words).expect(0).report
    assert new in Path("bad.ptx").read_text().splitlines()[found["line"] - 1]
    if "{s" in old:
        # The reproducer holds the texture: it differs as written, and not once the edit is undone.
        recipe = Path(found["recipe"]).absolute()
        assert results(recipe) != [[]]
        edit(recipe.with_suffix(".ptx"), new, old)
        assert results(recipe) == [[]]


def test_a_variable_that_cannot_be_carried_on_makes_its_reader_unproven():
    write("", ("hide", '"x", "y"', None), ("seek", '"y", "y"', "{'y': 11}"))
    edit(Path("k.ptx"), ".u64 hidden;", ".u64 hidden = generic(total);")
    with pytest.raises(UnprovenError, match="an earlier launch may have changed hidden"):
        results()
