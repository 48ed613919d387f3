"""Values go to a kernel, and arrays come back."""

from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.kernels import Struct, Surface, Texture, Tolerance
from pytest_d4r.kernels.calls import CallFailed
from tests.helpers import d4r, tool

SOURCE = "kernels.cu"
INTS = np.zeros(4, "i4")
FLOATS = np.zeros(4, "f4")


def test_a_template_is_instantiated_and_its_arrays_are_updated(kernel):
    scale = kernel(SOURCE, "scale<float, 4>", symbols={"bias": np.float32(1)})
    x = np.arange(1024, dtype="f4")
    y = np.zeros(1024, "f4")
    scale[4, 256](2.5, x, y)
    assert (y == 2.5 * x + 1).all()


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_each_compiler_sees_through_typedefs_and_tells_a_variables_type(factory, compiler):
    name = str(tool("nvcc")) if compiler == "nvcc" else compiler
    text = f'#include "{SOURCE}"\n'
    scale = factory(compiler=name)(text, "scale<real>", symbols={"bias": 3})
    y = np.zeros(2, "f4")
    scale[1, 2](2, np.array([1, 2], "f4"), y)
    assert y.tolist() == [5, 7]
    assert scale.name == "scale<float, 4u>"
    assert scale.ptx.count(".entry _Z5scale") == 1
    floats = {"stats::counts": np.zeros(2, "f4")}
    with pytest.raises(D4rError, match=r"float32, where the kernel takes int \[2\]"):
        factory(compiler=name)(text, "scale<real>", symbols=floats)[1, 2](2, y, y)


def test_views_point_into_their_array(kernel):
    x = np.arange(10, dtype="i4")
    out = np.zeros(2, "i4")
    kernel(SOURCE, "span")[1, 1](x[3:5], x[8:], out)
    assert out.tolist() == [5, 2]


@pytest.mark.parametrize("other", [lambda x: x, lambda x: np.frombuffer(x.data, "i4")[:1]])
def test_arrays_over_one_memory_alias(kernel, other):
    x = np.array([3, 9], "i4")
    kernel(SOURCE, "twice")[1, 1](x, other(x))
    assert x.tolist() == [8, 9]


@pytest.mark.parametrize(
    ("start", "ending"), [(1, "read-only$"), (0, "shares memory with argument 2. If the kernel")]
)
def test_a_writable_view_hides_no_write_to_a_read_only_one(factory, start, ending):
    x = np.array([3, 9], "i4")
    locked = x[:1]
    locked.flags.writeable = False
    with pytest.raises(D4rError, match=f"changed argument 1, which is .*{ending}"):
        factory()(SOURCE, "twice")[1, 1](locked, x[start:])
    assert x.tolist() == [3, 9]


def test_a_kernel_may_write_beside_a_read_only_view(factory):
    x = np.array([3, 9], "f4")
    locked = x[:1]
    locked.flags.writeable = False
    factory()(SOURCE, "scale<float, 4>")[1, 1](2, locked, x[1:])
    assert x.tolist() == [3, 6]


def test_scalars_take_the_types_of_the_signature(kernel):
    out = np.zeros(5)
    kernel(SOURCE, "scalars")[1, 1](True, np.int64(-3), 2**32 - 1, -(2**40), 1, out)
    assert out.tolist() == [1, -3, 2**32 - 1, -(2**40), 1]
    y = np.zeros(1, "i4")
    kernel(SOURCE, "plain")[1, 1](-4, 2.5, y)
    assert y[0] == -10


def test_a_struct_is_laid_out_as_in_c(kernel):
    job = kernel(SOURCE, "job")[1, 1]
    out = np.zeros(1, "f4")
    inner = Struct(np.int8(3), np.float64(0.5))
    job(Struct(np.int16(100), inner, out, np.int8(7)))
    assert out[0] == 108.5
    job(Struct(np.int16(100), inner, None, np.int8(7)))


def test_variables_are_set_and_read_back(kernel):
    counts = np.array([10, 20], "i4")
    count = kernel(SOURCE, "stats::count", symbols={"stats::counts": counts})
    count[1, 3](np.array([1, 2, 3], "i4"))
    count[1, 1](np.array([0], "i4"))
    assert counts.tolist() == [12, 22]
    x = np.array([5, 0], "i4")
    kernel(SOURCE, "through", symbols={"table": Struct(x, x[1:])})[1, 1]()
    assert x.tolist() == [5, 5]


def test_a_variable_that_is_not_set_is_noted(factory):
    call = factory()(SOURCE, "scale<float, 4>")[1, 4](1, FLOATS, FLOATS.copy())
    assert "bias" in call.notes[0]


def test_shared_memory_comes_fourth_as_in_numba(kernel):
    x = np.arange(64, dtype="i4")
    kernel(SOURCE, "reverse")[(1,), (64, 1), 0, 256](x)
    assert x.tolist() == list(range(63, -1, -1))


def test_a_texture_is_sampled_into_a_surface(kernel):
    texels = np.arange(8, dtype="f4").reshape(2, 4)
    out = np.full((2, 4), -1, "f4")
    kernel(SOURCE, "shift")[1, (4, 2)](Texture(texels, address="wrap"), Surface(out))
    assert out.tolist() == [[1, 2, 3, 0], [-1] * 4]


def test_an_empty_array_can_be_passed(kernel):
    fill = kernel("__global__ void fill(int n, int* y) { if (n) *y = 1; }", "fill")
    assert fill[1, 1](0, np.zeros(0, "i4")).outputs.allocations[0].size == 0


def test_a_source_may_be_text_a_header_ptx_or_a_binary(factory):
    Path("lib").mkdir()
    Path("lib/n.h").write_text("#define N (M + 1)\n")
    text = '#include "n.h"\ntemplate <int K> __global__ void set(int* y) { *y = N * K; }'
    Path("set.cuh").write_text(text)
    options = {"defines": {"M": 2}, "includes": [Path("lib").absolute()]}
    kernel = factory()
    ptx = kernel(text, "set<2>", **options).ptx
    Path("set.ptx").write_text(ptx)
    Path("set.so").write_bytes(b"\x7fELF\0" + ptx.encode() + b"\0tail")
    files = (Path(f"set.{suffix}").absolute() for suffix in ("cuh", "ptx", "so"))
    for source in (text, ptx, *files):
        y = np.zeros(1, "i4")
        kernel(source, "set<2>", **options)[1, 1](y)
        assert y[0] == 6


def test_an_overload_is_named_by_its_parameters(factory):
    y = np.zeros(1, "f4")
    factory()(SOURCE, "put(float *)")[1, 1](y)
    assert y[0] == 2


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("twice", [INTS], r"twice\(int\*, int\*\) takes 2 arguments, and was given 1"),
        ("twice", [INTS, FLOATS], r"argument 2 is an array of float32, where .* takes int\*"),
        ("twice", [INTS, np.zeros(4, "i8")], "argument 2 is an array of int64"),
        ("twice", [INTS[::2], INTS], "argument 1 is not contiguous"),
        ("twice", [INTS.astype(">i4"), INTS], "argument 1 has the type >i4"),
        ("twice", [0, INTS], "argument 1 is a number"),
        ("twice", [[1], INTS], "argument 1 is a list"),
        ("twice", [Surface(FLOATS), INTS], "argument 1 is a Surface"),
        ("twice", [read_only(INTS), INTS.copy()], "changed argument 1, which is read-only"),
        ("scalars", [0, 40_000, 0, 0, 0, None], "argument 2 is 40000, which does not fit in short"),
        ("scalars", [0, 0, -1, 0, 0, None], "does not fit in unsigned int"),
        ("scalars", [0, 1.5, 0, 0, 0, None], "argument 2 is 1.5, where the kernel takes short"),
        ("scalars", [0, 0, 0, INTS, 0, None], "argument 4 is an array, where"),
        ("plain", [1, 1e60, None], "does not fit in f32"),
        ("plain", [INTS, 1, None], "argument 1 is an array, where the kernel takes u32"),
        ("job", [Struct(3)], r"Give each number a type"),
        ("job", [Struct(np.int32(3))], "argument 1 has 8 bytes, where the kernel has 40"),
        ("job", [3], "is a number with no NumPy type"),
        ("shift", [Texture(FLOATS), None], r"argument 1 has the shape \(4,\)"),
        ("shift", [Texture(np.zeros((2, 2))), None], "has the type float64"),
        ("shift", [Texture(FLOATS[None], address="warp"), None], "Did you mean 'wrap'"),
        ("shift", [Texture(FLOATS[None], address=("wrap",)), None], "one mode, or a pair"),
        ("shift", [Surface(FLOATS[None]), Surface(FLOATS[None, :2])], "share memory"),
    ],
)
def test_a_wrong_argument_is_named(factory, name, arguments, message):
    with pytest.raises(D4rError, match=message):
        factory()(SOURCE, name)[1, 1](*arguments)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda k: k("absent.cu", "k"), "absent.cu is not a file"),
        (lambda k: k(SOURCE, "twise"), "Did you mean 'twice'"),
        (lambda k: k(SOURCE, "put"), r"several kernels named 'put'.*put\(int\*\), put\(float\*\)"),
        (lambda k: k(SOURCE, "scale<nothing>"), "nothing"),
        (lambda k: k(SOURCE, "twice", symbols={"bais": 1}), "no variable named 'bais'.*'bias'"),
        (lambda k: k(SOURCE, "through", symbols={"bias": INTS})[1, 1](), "bias has 16 bytes"),
        (lambda k: k(SOURCE, "twice", tolerance=1e-3), "takes a Tolerance"),
        (lambda k: k(SOURCE, "twice", tolerance=Tolerance(abs=np.nan)), "must be finite"),
        (lambda k: k(SOURCE, "twice", flags="-G"), "each take a list"),
        (lambda k: k(SOURCE, "twice")(INTS, INTS), "a grid and a block first"),
        (lambda k: k(SOURCE, "twice")[4], r"write twice\[grid, block\]"),
        (lambda k: k(SOURCE, "twice")[0.5, 1], "whole number"),
        (lambda k: k(SOURCE, "twice")[-1, 1], "whole number"),
        (lambda k: k(SOURCE, "twice")[1, 2048], "threads in a block"),
        (lambda k: k(SOURCE, "twice")[1, 1, 256], r"write twice\[grid, block, 0, 256\]"),
    ],
)
def test_wrong_use_says_what_to_write(factory, use, message):
    with pytest.raises(D4rError, match=message):
        use(factory())


def test_a_kernel_that_fails_leaves_the_arrays_alone(kernel):
    y = np.zeros(1, "i4")
    with pytest.raises(CallFailed, match=r"(?s)^error: .*a call of crash of"):
        kernel(SOURCE, "crash")[1, 1](y)
    assert y[0] == 0


def test_a_race_fails_a_call_when_that_is_asked(factory, zluda):
    racy = "__global__ void k(int* y) { *y = threadIdx.x; }"
    on_zluda = factory(device="zluda", zluda=str(zluda), races=True)
    on_zluda(racy, "k")[1, 1](INTS.copy())
    with pytest.raises(CallFailed, match="race"):
        on_zluda(racy, "k")[1, 64](INTS.copy())


def test_a_call_is_kept_as_a_capture(factory):
    call = factory()(SOURCE, "scale<float, 4>", symbols={"bias": 1})[1, 4](2, FLOATS, FLOATS.copy())
    call.save("kept")
    d4r("inspect", "kept").expect(0, "scale<float, 4u>(float, float const*, float*)")
    with pytest.raises(D4rError, match="earlier recording"):
        call.save("kept")
    call.save("kept", replace=True)


@pytest.mark.parametrize(
    ("pointee", "wrong", "right"),
    [
        ("long", "f8", "l"),
        ("size_t", "i4", "u8"),
        ("bool", "f4", "?"),
        ("int2", "f4", "i4"),
        ("long2", "f8", "l"),
        ("float*", "f4", "u8"),
    ],
)
def test_a_pointer_refuses_an_array_of_another_type(factory, pointee, wrong, right):
    kernel = factory()(f"__global__ void k({pointee}* y) {{ y[0] = y[1]; }}", "k")
    kernel[1, 1](np.zeros(4, right))
    with pytest.raises(D4rError, match="where the kernel takes"):
        kernel[1, 1](np.zeros(4, wrong))


def test_a_reference_takes_an_array_and_no_number(factory):
    kernel = factory()("__global__ void k(double& y) { y = 3; }", "k")[1, 1]
    y = np.zeros(1)
    kernel(y)
    assert y[0] == 3
    with pytest.raises(D4rError, match="is a number, where the kernel takes double&"):
        kernel(1.5)


def test_a_plain_char_may_have_either_sign(factory):
    kernel = factory()("__global__ void k(char c, char* y) { *y = c; }", "k")[1, 1]
    y = np.zeros(1, "u4")
    for number in (-56, 200):
        kernel(number, y)
        assert y[0] == 200
    with pytest.raises(D4rError, match="does not fit in char"):
        kernel(256, y)


def test_a_record_in_the_other_byte_order_is_refused(factory):
    kernel = factory()("struct S { int a; }; __global__ void k(S s) {}", "k")
    with pytest.raises(D4rError, match="no kernel can read"):
        kernel[1, 1](np.zeros(1, [("a", ">i4")])[0])


@pytest.mark.parametrize("dtype", ["S4", "m8[s]"])
def test_a_pointer_to_numbers_refuses_an_array_of_what_is_no_number(factory, dtype):
    with pytest.raises(D4rError, match=r"where the kernel takes int\*"):
        factory()(SOURCE, "twice")[1, 1](np.zeros(4, dtype), INTS.copy())
