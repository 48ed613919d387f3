"""WMMA and images, in kernels that clang builds, against NumPy."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from pytest_d4r.devices.emulator import images
from pytest_d4r.devices.emulator.faults import MemoryFault, Unjudged
from tests.emulator.programs import TARGETS, Gpu, compile_hip

# The fragments are laid out as in AMD's articles on WMMA for each generation.
SOURCE = r"""
#define KERNEL extern "C" __attribute__((global)) void
#define VECTOR(type, count) type __attribute__((ext_vector_type(count)))
#define INTRINSIC(name) __asm("llvm.amdgcn." name)
#define DEVICE __attribute__((device))
#define LANE __builtin_amdgcn_workitem_id_x()
#ifdef __GFX12__
#define WMMA(name) __builtin_amdgcn_wmma_##name##_w32_gfx12
#define HIGH
enum { DEPTH = 8 };
#define K(at) (LANE / 16 * 8 + at)
#define ROW(at) (LANE / 16 * 8 + at)
#define SLOT(type, at) at
#define SLOTS(type) 8
#else
#define WMMA(name) __builtin_amdgcn_wmma_##name##_w32
#define HIGH , true
enum { DEPTH = 16 };
#define K(at) at
#define ROW(at) (2 * at + LANE / 16)
#define SLOT(type, at) (sizeof(type) == 2 ? 2 * at + 1 : at)
#define SLOTS(type) (32 / sizeof(type))
#endif
#define PRODUCT(name, Factor, Sum, call) KERNEL name(const Factor* x, const Factor* y, Sum* z) { \
    typedef VECTOR(Factor, DEPTH) Factors; typedef VECTOR(Sum, SLOTS(Sum)) Sums;                 \
    Factors a, b; Sums c = {}; z += 256 * __builtin_amdgcn_workgroup_id_x();                     \
    for (int at = 0; at < DEPTH; ++at) a[at] = x[LANE % 16 * 16 + K(at)], b[at] = y[K(at) * 16 + LANE % 16]; \
    for (int at = 0; at < 8; ++at) c[SLOT(Sum, at)] = z[ROW(at) * 16 + LANE % 16];               \
    c = call;                                                                                    \
    for (int at = 0; at < 8; ++at) z[ROW(at) * 16 + LANE % 16] = c[SLOT(Sum, at)]; }
typedef VECTOR(int, DEPTH / 4) Bytes;
#define BYTES(value) __builtin_bit_cast(Bytes, value)
PRODUCT(f16_f32, _Float16, float, WMMA(f32_16x16x16_f16)(a, b, c))
PRODUCT(bf16_f32, short, float, WMMA(f32_16x16x16_bf16)(a, b, Sums{}) + c)
PRODUCT(f16_f16, _Float16, _Float16, WMMA(f16_16x16x16_f16)(a, b, c HIGH))
PRODUCT(i8_i32, char, int, WMMA(i32_16x16x16_iu8)(true, BYTES(a), true, BYTES(b), c, false))
#ifdef __GFX12__
PRODUCT(fp8_f32, char, float, WMMA(f32_16x16x16_fp8_fp8)(BYTES(a), BYTES(b), c))
#endif

typedef VECTOR(float, 4) Texel;
typedef VECTOR(_Float16, 4) Halves;
typedef VECTOR(int, 8) Image;
typedef VECTOR(int, 4) Words;
DEVICE Texel load2(int, int, int, Image, int, int) INTRINSIC("image.load.2d.v4f32.i32");
DEVICE Halves load2h(int, int, int, Image, int, int) INTRINSIC("image.load.2d.v4f16.i32");
DEVICE void store2(Texel, int, int, int, Image, int, int) INTRINSIC("image.store.2d.v4f32.i32");
DEVICE void store2h(Halves, int, int, int, Image, int, int) INTRINSIC("image.store.2d.v4f16.i32");
DEVICE Texel size2(int, int, Image, int, int) INTRINSIC("image.getresinfo.2d.v4f32.i32");
DEVICE Texel sample2(int, float, float, Image, Words, bool, int, int) INTRINSIC("image.sample.lz.2d.v4f32.f32");
DEVICE Texel gather2(int, float, float, Image, Words, bool, int, int) INTRINSIC("image.gather4.lz.2d.v4f32.f32");
DEVICE Texel sample3(int, float, float, float, Image, Words, bool, int, int) INTRINSIC("image.sample.lz.3d.v4f32.f32");
DEVICE Texel sample2a(int, float, float, float, Image, Words, bool, int, int) INTRINSIC("image.sample.lz.2darray.v4f32.f32");
DEVICE Texel load1(Words, int, int, int, int) INTRINSIC("struct.buffer.load.format.v4f32");
DEVICE void store1(Texel, Words, int, int, int, int) INTRINSIC("struct.buffer.store.format.v4f32");
#define ON_IMAGE(name, statement) KERNEL name(const Image* image, const Texel* places, Texel* data) { \
    Texel at = places[LANE], &texel = data[LANE]; const Words* words = (const Words*)image; statement; }
ON_IMAGE(load, texel = load2(15, at.x, at.y, *image, 0, 0))
ON_IMAGE(load_halves, texel = __builtin_convertvector(load2h(15, at.x, at.y, *image, 0, 0), Texel))
ON_IMAGE(store, store2(texel, 15, at.x, at.y, *image, 0, 0))
ON_IMAGE(store_halves, store2h(__builtin_convertvector(texel, Halves), 15, 1, 0, *image, 0, 0))
ON_IMAGE(size, texel = size2(15, 0, *image, 0, 0))
ON_IMAGE(sample, texel = sample2(15, at.x, at.y, *image, words[2], false, 0, 0))
ON_IMAGE(gather, texel = gather2(1, at.x, at.y, *image, words[2], false, 0, 0))
ON_IMAGE(sample_3d, texel = sample3(15, at.x, at.y, at.z, *image, words[2], false, 0, 0))
ON_IMAGE(sample_2d_array, texel = sample2a(15, at.x, at.y, at.z, *image, words[2], false, 0, 0))
ON_IMAGE(swap_in_buffer, Texel old = load1(*words, at.x, 0, 0, 0); store1(texel, *words, at.x, 0, 0, 0); texel = old)
"""  # noqa: E501
PRODUCTS = {
    "f16_f32": (np.float16, np.float32),
    "bf16_f32": (ml_dtypes.bfloat16, np.float32),
    "f16_f16": (np.float16, np.float16),
    "i8_i32": (np.int8, np.int32),
    "fp8_f32": (ml_dtypes.float8_e4m3fn, np.float32),
}
RAMP = np.array([[0, 10, 20, 30], [100, 110, 120, 130]], np.float32)


@cache
def gpu_of(target):
    return Gpu(compile_hip(SOURCE, target, "-O2"), target)


@pytest.fixture(params=TARGETS)
def gpu(request):
    return gpu_of(request.param)


def test_wmma_multiplies_matrices(gpu):
    random = np.random.default_rng(7)
    for name, (factor, total) in list(PRODUCTS.items())[: 4 if gpu.target == "gfx1100" else 5]:
        a, b = random.integers(-8, 9, (2, 16, 16))
        c = random.integers(-99, 99, (3, 16, 16))
        *_, found = gpu.run(
            name, a.astype(factor), b.astype(factor), c.astype(total), grid=(3, 1, 1)
        )
        assert found.tolist() == (a @ b + c).tolist(), name


def test_wmma_in_part_of_a_wave_is_unjudged(gpu):
    with pytest.raises(Unjudged, match="every lane active"):
        gpu.run("f16_f32", *np.zeros((3, 256), np.float32), block=(16, 1, 1))


def on_image(gpu, name, descriptor, places, texels=0):
    """`places` are each thread's coordinates."""
    padded = np.zeros((len(places), 4), np.float32)
    padded[:, : len(places[0])] = places
    texels = np.zeros_like(padded) if texels == 0 else np.array(texels)
    if texels.dtype != np.float32:
        texels = texels.astype(np.float32 if texels.dtype.kind == "f" else np.int32)
    arguments = np.frombuffer(descriptor, np.uint8), padded, texels
    return gpu.run(name, *arguments, block=(len(places), 1, 1))[2]


def ramp(gpu, kind="2d", size=(4, 2, 1)):
    return images.image_descriptor(gpu.target, gpu.put(RAMP)[0], size, kind, (32,), "float")


@pytest.mark.parametrize(
    ("bits", "number", "texel", "stored", "loaded"),
    [
        ((8, 8, 8, 8), "unorm", [0.2, 2, -1, np.nan], "33ff0000", [0.2, 1, 0, 0]),
        ((16, 16), "snorm", [-2, 1.0, 9, 9], "0180ff7f", [-1, 1, 0, 1]),
        ((16, 16), "float", [1.0009, 1e9, 9, 9], "003cff7b", [1, 65504, 0, 1]),
        ((10, 10, 10, 2), "unorm", [1, 0, 1 / 3, 1], "ff0350d5", [1, 0, 1 / 3, 1]),
        ((32,), "float", [0.1, 9, 9, 9], "cdcccc3d", [0.1, 0, 0, 1]),
        ((8, 8, 8, 8), "sint", [-5, 300, -300, 7], "fb7f8007", [-5, 127, -128, 7]),
        ((16, 16), "uint", [70000, 3, 9, 9], "ffff0300", [65535, 3, 0, 1]),
    ],
)
def test_a_store_and_a_load_convert_the_format(gpu, bits, number, texel, stored, loaded):
    address, rows = gpu.put(np.zeros((2, 16), np.uint8))
    image = images.image_descriptor(gpu.target, address, (3, 2, 1), "2d", bits, number, 16)
    on_image(gpu, "store", image, [(2, 1), (3, 0), (-1, 1), (0, 2)], [texel] * 4)
    assert rows.tobytes().hex() == "00" * 24 + stored + "00" * 4
    found = on_image(gpu, "load", image, [(2, 1), (2, 2)])
    found = found.view(np.int32) if number.endswith("int") else found
    assert found[0].tolist() == np.array(loaded, found.dtype).tolist()
    assert found[1].tolist() == [0, 0, 0, len(bits) < 4]


def test_halves_travel_two_to_a_register(gpu):
    address, texels = gpu.put(np.zeros(8, np.float32))
    image = images.image_descriptor(gpu.target, address, (2, 1, 1), "2d", (32,) * 4, "float")
    on_image(gpu, "store_halves", image, [(0, 0)], [[1.5, -2, 3, 0.25]])
    assert texels.tolist() == [0, 0, 0, 0, 1.5, -2, 3, 0.25]
    assert on_image(gpu, "load_halves", image, [(1, 0)]).tolist() == [[1.5, -2, 3, 0.25]]


def test_a_kernel_can_ask_for_an_images_size(gpu):
    assert on_image(gpu, "size", ramp(gpu), [(0,)]).view(np.int32).tolist() == [[4, 2, 0, 1]]


@pytest.mark.parametrize(
    ("mode", "is_linear", "expected"),
    [
        ("clamp", False, [110, 100, 130]),
        ("wrap", False, [110, 130, 110]),
        ("mirror", False, [110, 100, 120]),
        ("border", False, [110, 0, 0]),
        ("clamp", True, [62.5, 100, 130]),
        ("wrap", True, [62.5, 130, 105]),
        ("border", True, [62.5, 0, 0]),
    ],
)
def test_sampling_addresses_and_filters(gpu, mode, is_linear, expected):
    image = ramp(gpu) + images.sampler_descriptor([mode] * 3, is_linear, normalized=True)
    found = on_image(gpu, "sample", image, [(7 / 16, 0.5), (-1 / 8, 0.75), (1.25, 0.75)])
    assert found.tolist() == [[each, 0, 0, 1] for each in expected]


def test_a_volume_is_filtered_in_depth_and_an_array_is_not(gpu):
    sampler = images.sampler_descriptor(["clamp"] * 3, linear=True, normalized=False)
    for kind, expected in ("3d", 40), ("2d_array", 115):
        image = ramp(gpu, kind, (2, 2, 2)) + sampler
        assert on_image(gpu, f"sample_{kind}", image, [(1, 1, 0.75)])[0, 0] == expected


def test_a_gather_goes_round_four_texels(gpu):
    image = ramp(gpu) + images.sampler_descriptor(["clamp"] * 3, linear=False, normalized=False)
    assert on_image(gpu, "gather", image, [(2, 1)]).tolist() == [[110, 120, 20, 10]]


def test_a_buffer_converts_its_format_and_checks_its_range(gpu):
    address, stored = gpu.put(np.array([0, 51, 255], np.uint8))
    buffer = images.buffer_descriptor(gpu.target, address, 2, (8,), "unorm")
    found = on_image(gpu, "swap_in_buffer", buffer, [(1,), (2,)], [[0.4, 0, 0, 0]] * 2)
    assert found[:, 0].tolist() == [np.float32(0.2), 0]
    assert stored.tolist() == [0, 102, 255]


def test_an_image_that_is_larger_than_its_allocation_faults(gpu):
    with pytest.raises(MemoryFault, match="offset 32 of an allocation of 32 bytes, in `image_load"):
        on_image(gpu, "load", ramp(gpu, size=(4, 3, 1)), [(0, 2)])


def test_a_descriptor_that_it_does_not_know_is_unjudged(gpu):
    for descriptor, words in (bytes(48), "untiled image"), (ramp(gpu, "3d") + bytes(16), "is 3d"):
        with pytest.raises(Unjudged, match=words):
            on_image(gpu, "sample", descriptor, [(0, 0)])
