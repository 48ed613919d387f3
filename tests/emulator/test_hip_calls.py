"""The emulated HIP's calls, made in this process. What they must answer is from clr's source."""

import ctypes
import struct
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.devices.emulator.hip import modules
from pytest_d4r.devices.emulator.hip.environment import GPUS_VARIABLE, OVERRIDES_VARIABLE
from pytest_d4r.devices.emulator.hip.server import InProcessHip
from pytest_d4r.errors import DeviceError, UnjudgedError
from tests.emulator.on_hip import KERNEL
from tests.emulator.programs import compile_hip

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NOT_FOUND, NOT_SUPPORTED = 1, 2, 100, 500, 801
HOST, DEVICE, ARRAY = 1, 2, 10
U8, FLOAT = 1, 32
WRAP, CLAMP, BORDER = 0, 1, 3
SOURCE = f"""
#define DEVICE __attribute__((device))
typedef float v4 __attribute__((ext_vector_type(4)));
typedef int i4 __attribute__((ext_vector_type(4)));
typedef int i8 __attribute__((ext_vector_type(8)));
DEVICE v4 sample(int, float, float, i8, i4, bool, int, int)
    asm("llvm.amdgcn.image.sample.lz.2d.v4f32.f32");
DEVICE v4 load(i4, int, int, int, int) asm("llvm.amdgcn.struct.buffer.load.format.v4f32");
DEVICE void store(v4, int, int, int, i8, int, int) asm("llvm.amdgcn.image.store.2d.v4f32.i32");
DEVICE float texel(int *object, float *at) {{
  return sample(15, at[0], at[1], *(i8 *)object, *(i4 *)(object + 12), false, 0, 0).x;
}}
extern "C" {{ DEVICE unsigned step = 5; DEVICE struct {{ int *words[11]; }} reference; }}
{KERNEL} add(unsigned *at) {{ *at += step; }}
{KERNEL} fetch(int *object, float *at) {{ *at = texel(object, at); }}
{KERNEL} fetch_bound(float *at) {{ *at = texel(reference.words[9], at); }}
{KERNEL} fetch_linear(int *object, float *at) {{ *at = load(*(i4 *)object, *at, 0, 0, 0).x; }}
{KERNEL} paint(int *it) {{ store(v4(it[8] * 10 + it[9]), 1, 1, 0, *(i8 *)it, 0, 0); }}
{KERNEL} unknown(void *) {{ asm("s_sendmsg 1\\n s_nop NOP"); }}
"""


@pytest.fixture(scope="module")
def code():
    return compile_hip(SOURCE.replace("NOP", "0"), "gfx1100", "-O1")


class Hip:
    """An argument is a number, or bytes or an array to point at."""

    def __init__(self, gpus="gfx1100", **variables):
        self.server = InProcessHip({GPUS_VARIABLE: gpus, **variables})

    def status(self, name, *arguments):
        kept = [np.frombuffer(a + b"\0", "u1") if isinstance(a, bytes) else a for a in arguments]
        words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in kept]
        packed = np.array([*words, *[0] * 12], "u8")
        return self.server.handler(f"hip{name}".encode(), packed.ctypes.data)

    def call(self, name, *arguments):
        assert self.status(name, *arguments) == 0

    def get(self, name, *arguments, dtype="u8"):
        result = np.zeros(1, dtype)
        self.call(name, result, *arguments)
        return result.item()

    def put(self, values):
        address = self.get("Malloc", values.nbytes)
        self.call("MemcpyHtoD", address, values, values.nbytes)
        return address

    def read(self, address, count=1, dtype="u4"):
        values = np.zeros(count, dtype)
        self.call("MemcpyDtoH", values, address, values.nbytes)
        return values.tolist()

    def launch(self, module, name, *arguments, stream=0, threads=1, shared_bytes=0):
        function = self.get("ModuleGetFunction", module, name.encode())
        values = np.array(arguments, "u8")
        pointers = values.ctypes.data + 8 * np.arange(len(values), dtype="u8")
        shape = 1, 1, 1, threads, 1, 1, shared_bytes
        return self.status("ModuleLaunchKernel", function, *shape, stream, pointers)

    def array(self, texels, code=FLOAT):
        height, width = texels.shape
        array = self.get("ArrayCreate", struct.pack("QQII", width, height, code, 1))
        ends = end(HOST, texels, texels.strides[0]) + end(ARRAY, array)
        self.call("MemcpyParam2D", ends + struct.pack("QQ", texels.strides[0], height))
        return array

    def fetch(self, module, kernel, place, *texture):
        address = self.put(np.array(place, "f4"))
        assert self.launch(module, kernel, *texture, address) == 0
        return self.read(address, dtype="f4")[0]


def end(memory, start, pitch=0, x=0, y=0):
    """Half of a hip_Memcpy2D."""
    start = start.ctypes.data if isinstance(start, np.ndarray) else start
    places = [start * (memory == kind) for kind in (HOST, DEVICE, ARRAY)]
    return struct.pack("2Qi4Q", x, y, memory, *places, pitch)


def resource(kind, start, *layout):
    return struct.pack("i4xQiiQQQ96x", kind, start, *layout, *[0] * (5 - len(layout)))


def sampler(modes=(CLAMP,) * 3, flags=0, anisotropy=0, border=0.0):
    return struct.pack("3iiII16x4f48x", *modes, 0, flags, anisotropy, *[border] * 4)


@pytest.fixture
def hip():
    return Hip()


@pytest.fixture
def module(hip, code):
    return hip.get("ModuleLoadData", code)


def test_the_properties_hold_what_zludas_cache_is_keyed_by():
    hip = Hip("gfx1100,gfx1010:xnack-@1750")
    properties = np.zeros(1472, "u1")
    hip.call("GetDevicePropertiesR0600", properties, 1)
    assert bytes(properties[1160:1176]) == b"gfx1010:xnack-\0\0"
    assert struct.unpack_from("<i", properties, 348) == (1_750_000,)
    assert hip.get("DeviceGetAttribute", 5, 1, dtype="i4") == 1_750_000
    assert hip.get("DeviceGetAttribute", 74, 0, dtype="i4") == 65536
    assert hip.status("DeviceGetAttribute", properties, 64, 0) == INVALID_VALUE
    assert hip.status("DeviceGet", properties, 2) == 101


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({"HIP_VISIBLE_DEVICES": "1,0", "CUDA_VISIBLE_DEVICES": "0"}, ["gfx1201", "gfx1036"]),
        ({"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0,1"}, ["gfx1201"]),
        ({"HIP_VISIBLE_DEVICES": "-1,0"}, []),
    ],
)
def test_variables_choose_the_visible_gpus(variables, names):
    hip = Hip("gfx1036,gfx1201", **variables)
    assert hip.status("Init") == (0 if names else NO_DEVICE)
    for ordinal, name in enumerate(names):
        assert hip.get("DeviceGetName", 32, ordinal, dtype="S32") == f"Emulated {name}".encode()
    assert hip.status("SetDevice", len(names))


def test_a_kernel_cannot_reach_another_gpus_memory_and_later_calls_fail(code):
    hip = Hip("gfx1100,gfx1100")
    module = hip.get("ModuleLoadData", code)
    hip.call("SetDevice", 1)
    pinned, foreign = hip.get("HostMalloc", 4), hip.get("Malloc", 4)
    hip.call("SetDevice", 0)
    assert hip.launch(module, "add", pinned) == 0
    assert ctypes.c_uint.from_address(pinned).value == 5
    assert hip.launch(module, "add", foreign) == 0  # as on a GPU, it fails later
    assert hip.status("DeviceSynchronize") == hip.status("MemcpyDtoH", pinned, pinned, 4) == 700


def test_copies_and_fills_stay_inside_their_allocation(hip):
    address = hip.put(np.zeros(6, "u2"))
    hip.call("MemsetD16", address + 2, 0xFFFF_0102, 4)
    hip.call("Memset2D", address, 6, 9, 1, 2)
    assert hip.read(address, 6, "u2") == [9, 0x102, 0x102, 0x109, 0x102, 0]
    assert hip.status("MemsetD32", address, 0, 4) == INVALID_VALUE
    assert hip.status("MemcpyHtoD", address + 1, bytes(12), 12) == INVALID_VALUE
    hip.call("Free", address)
    assert hip.status("Free", address) == INVALID_VALUE
    assert hip.status("Malloc", np.zeros(1), 1 << 40) == OUT_OF_MEMORY


def test_a_copy_of_rows_leaves_what_lies_between_them(hip):
    array = hip.array(np.arange(12, dtype="u1").reshape(3, 4), U8)
    rows = np.full((2, 3), 99, "u1")
    ends = end(ARRAY, array, x=1, y=1) + end(HOST, rows, 3)
    hip.call("MemcpyParam2D", ends + struct.pack("QQ", 2, 2))
    assert rows.tolist() == [[5, 6, 99], [9, 10, 99]]
    assert hip.status("MemcpyParam2D", ends + struct.pack("QQ", 2, 3)) == INVALID_VALUE


def test_a_copy_in_3d_steps_by_layers(hip):
    array = hip.get("Array3DCreate", struct.pack("QQQIII", 2, 2, 2, U8, 1, 0))
    values, corner = np.arange(8, dtype="u1"), np.zeros(2, "u1")

    def copy(source, target, *shape):
        hip.call("DrvMemcpy3D", struct.pack("4Qi5Q" * 2 + "3Q", *source, *target, *shape))

    in_array = ARRAY, 0, 0, array, 0, 0
    copy((0, 0, 0, 0, HOST, values.ctypes.data, 0, 0, 2, 2), (0, 0, 0, 0, *in_array), 2, 2, 2)
    copy((1, 1, 0, 0, *in_array), (0, 0, 0, 0, HOST, corner.ctypes.data, 0, 0, 1, 1), 1, 1, 2)
    assert corner.tolist() == [3, 7]


def test_a_pointer_tells_its_kind_and_its_range(hip, module):
    start, size = np.zeros(1, "u8"), np.zeros(1, "u8")
    hip.call("ModuleGetGlobal", start, size, module, b"step")
    variable = start.item()
    hip.call("MemGetAddressRange", start, size, variable + 3)
    assert (start.item(), size.item(), hip.read(variable)) == (variable, 4, [5])
    assert hip.get("PointerGetAttribute", 2, variable, dtype="u4") == DEVICE
    assert hip.get("PointerGetAttribute", 2, hip.get("HostMalloc", 4), dtype="u4") == HOST
    hip.call("ModuleUnload", module)
    assert hip.status("MemGetAddressRange", start, size, variable) == NOT_FOUND
    ordinal = np.zeros(1, "i4")
    results = np.array([ordinal.ctypes.data], "u8")
    hip.call("DrvPointerGetAttributes", 1, np.array([9], "u4"), results, variable)
    assert ordinal.item() == -2


def test_a_launch_that_does_not_fit_is_refused(hip, module, capsys):
    address = hip.put(np.zeros(1, "u4"))
    assert hip.launch(module, "add", address, threads=1025) == INVALID_VALUE
    assert hip.launch(module, "add", address, shared_bytes=65537) == INVALID_VALUE
    assert "65,536 bytes of shared memory" in capsys.readouterr().err
    assert hip.status("ModuleGetFunction", np.zeros(1), module, b"absent") == NOT_FOUND
    assert hip.read(address) == [0]
    function = hip.get("ModuleGetFunction", module, b"add")
    occupancy = "ModuleOccupancyMaxActiveBlocksPerMultiprocessorWithFlags"
    assert hip.get(occupancy, function, 64, 20_000, dtype="i4") == 3
    assert hip.get("FuncGetAttribute", 0, function, dtype="i4") == 1024


def test_captured_work_runs_only_when_its_graph_is_launched(hip, module):
    address = hip.put(np.zeros(1, "u4"))
    first, second = hip.get("StreamCreate"), hip.get("StreamCreate")
    event, graph = hip.get("EventCreate"), np.zeros(1, "u8")
    hip.call("StreamBeginCapture", first)
    hip.call("EventRecord", event, first)
    hip.call("StreamWaitEvent", second, event)
    for stream in first, second:
        assert hip.launch(module, "add", address, stream=stream) == 0
    assert hip.status("StreamSynchronize", second) == 900
    hip.call("StreamEndCapture", first, graph)
    assert hip.read(address) == [0]
    instance = hip.get("GraphInstantiateWithFlags", graph.item())
    hip.call("GraphDestroy", graph.item())
    for _ in range(2):
        hip.call("GraphLaunch", instance, second)
    assert hip.read(address) == [20]


TEXELS = np.array([[1, 2], [3, 4]], "f4")


def test_each_axis_has_its_address_mode_and_a_border_has_no_colour(hip, module):
    array = resource(0, hip.array(TEXELS))
    texture = hip.get("TexObjectCreate", array, sampler((WRAP, BORDER, 0), flags=2, border=9))
    assert hip.fetch(module, "fetch", (1.25, 0.75), texture) == 3
    assert hip.fetch(module, "fetch", (0.25, 1.75), texture) == 0
    unnormalized = hip.get("TexObjectCreate", array, sampler((WRAP,) * 3))
    assert hip.fetch(module, "fetch", (2.5, 0.5), unnormalized) == 2


def test_anisotropy_an_odd_pitch_and_a_cube_map_are_refused(hip, module):
    result = np.zeros(1, "u8")
    start = hip.put(np.arange(128, dtype="f4"))
    rows = resource(3, start, FLOAT, 1, 2, 2, 256)
    assert hip.status("TexObjectCreate", result, rows, sampler(anisotropy=1)) == NOT_SUPPORTED
    odd = resource(3, start, FLOAT, 1, 2, 2, 32)
    assert hip.status("TexObjectCreate", result, odd, sampler()) == INVALID_VALUE
    cube = struct.pack("QQQIII", 2, 2, 6, FLOAT, 1, 4)
    assert hip.status("Array3DCreate", result, cube) == INVALID_VALUE
    assert hip.fetch(module, "fetch", (1.5, 1.5), hip.get("TexObjectCreate", rows, sampler())) == 65


def test_bytes_are_read_as_fractions_unless_integers_are_asked_for(hip, module):
    memory = resource(2, hip.put(np.array([0, 255], "u1")), U8, 1, 2)
    fractions, integers = (hip.get("TexObjectCreate", memory, sampler(flags=n)) for n in (0, 1))
    assert hip.fetch(module, "fetch_linear", [1], fractions) == 1
    assert np.float32(hip.fetch(module, "fetch_linear", [1], integers)).view("u4") == 255


def test_a_texture_is_memory_and_keeps_its_array(hip, module):
    def free_bytes():
        return hip.get("MemGetInfo")

    at_first = free_bytes()
    array = hip.array(TEXELS)
    texture = hip.get("TexObjectCreate", resource(0, array), sampler())
    assert hip.get("MemGetAddressRange", 0, texture) == texture
    hip.call("ArrayDestroy", array)
    assert hip.fetch(module, "fetch", (1.5, 1.5), texture) == 4
    hip.call("DestroyTextureObject", texture)
    assert free_bytes() == at_first - 8  # the coordinates


def test_a_surface_tells_the_device_library_its_format(hip, module):
    texels = TEXELS.copy()
    array = hip.array(texels)
    assert hip.launch(module, "paint", hip.get("CreateSurfaceObject", resource(0, array))) == 0
    hip.call("MemcpyParam2D", end(ARRAY, array) + end(HOST, texels, 8) + struct.pack("QQ", 8, 2))
    assert texels.tolist() == [[1, 151], [3, 4]]  # HSA's FLOAT is 15, and its R is 1


def test_a_references_settings_count_from_its_next_binding(hip, module):
    reference = hip.get("ModuleGetTexRef", module, b"reference")
    array = hip.array(TEXELS)
    hip.call("TexRefSetArray", reference, array, 1)
    hip.call("TexRefSetAddressMode", reference, 0, BORDER)
    hip.call("TexRefSetFilterMode", reference, 1)
    assert hip.fetch(module, "fetch_bound", (2, 0.5)) == 2
    hip.call("TexRefSetArray", reference, array, 1)
    assert hip.fetch(module, "fetch_bound", (2, 0.5)) == 1
    assert hip.status("ModuleGetTexRef", np.zeros(1), module, b"step") == NOT_FOUND


def fingerprint(code, value=1, threads=1, address_mode=CLAMP, fills=False):
    """Of a launch whose argument points at a pointer to `value`, and at a texture."""
    hip = Hip()
    module = hip.get("ModuleLoadData", code)
    with pytest.raises(UnjudgedError) as raised, hip.server.launching(60):  # noqa: PT012
        image = resource(0, hip.array(TEXELS))
        texture = hip.get("TexObjectCreate", image, sampler((address_mode,) * 3))
        table = hip.put(np.array([hip.put(np.array([value], "u4")), texture], "u8"))
        hip.launch(module, "unknown", table, threads=threads)
        if fills:
            hip.call("MemsetD8", table, 0, 1)
        hip.call("DeviceSynchronize")
    return raised.value.fingerprint


def test_a_fingerprint_follows_code_data_and_calls_but_not_addresses(code):
    other_code = compile_hip(SOURCE.replace("NOP", "1"), "gfx1100", "-O1")
    other_neighbour = compile_hip(
        SOURCE.replace("NOP", "0").replace("+= step", "*= step * *at"), "gfx1100", "-O1"
    )
    assert fingerprint(code) == fingerprint(code) == fingerprint(other_neighbour)
    others = [
        fingerprint(other_code),
        fingerprint(code, value=2),
        fingerprint(code, threads=2),
        fingerprint(code, address_mode=BORDER),
        fingerprint(code, fills=True),
    ]
    assert len({fingerprint(code), *others}) == 6


def test_a_bug_of_the_emulator_is_no_fault_of_the_code(hip, module, monkeypatch):
    monkeypatch.setattr("pytest_d4r.devices.emulator.dispatch.dispatch", None)
    with pytest.raises(UnjudgedError, match="the emulator has a bug"), hip.server.launching(60):
        hip.launch(module, "add", 0)
    monkeypatch.setattr(modules, "_check", None)
    with pytest.raises(UnjudgedError, match="the emulated HIP has a bug"), hip.server.launching(60):
        hip.launch(module, "add", 0)


def test_a_fault_is_raised_although_no_call_reported_it(hip, module):
    with pytest.raises(DeviceError, match="stopped the launch"), hip.server.launching(60):
        hip.launch(module, "add", 0)


OVERRIDE = f"""
#define SETTING __attribute__((device, used)) unsigned
#define COUNT(place) if (!__builtin_amdgcn_workitem_id_x()) __atomic_fetch_add(at + place, 1, 0)
SETTING d4r_prep_blocks = 2; SETTING d4r_block_z = 3; SETTING d4r_post1_grid_y = 4;
{KERNEL} add_prep(unsigned *at) {{ COUNT(0); }}
{KERNEL} add(unsigned *at) {{ COUNT(1); at[3] = at[0]; }}
{KERNEL} add_post1(unsigned *at) {{ COUNT(2); at[4] = at[1]; }}
"""


def test_an_override_runs_by_d4rs_conventions_and_an_unknown_one_is_unjudged(code, capsys):
    native = compile_hip(OVERRIDE, "gfx1100", "-O1")
    Path("add.hsaco").write_bytes(native)
    hip = Hip(**{OVERRIDES_VARIABLE: "."})
    address = hip.put(np.zeros(5, "u4"))
    assert hip.launch(hip.get("ModuleLoadData", code), "add", address) == 0
    assert hip.read(address, 5) == [2, 3, 4, 2, 3]
    assert '[d4r-native] "add" -> add.hsaco' in capsys.readouterr().err
    Path("add.hsaco").write_bytes(native.replace(b"d4r_block_z", b"d4r_block_w"))
    with pytest.raises(UnjudgedError, match="d4r_block_w"), hip.server.launching(60):
        hip.launch(hip.get("ModuleLoadData", code), "add", address)


def test_arguments_may_come_in_one_buffer(hip, module):
    address = hip.put(np.zeros(1, "u4"))
    buffer, size = np.array([address], "u8"), np.array([8], "u8")
    extra = np.array([1, buffer.ctypes.data, 2, size.ctypes.data, 3], "u8")
    function = hip.get("ModuleGetFunction", module, b"add")
    hip.call("ModuleLaunchKernel", function, *[1] * 6, 0, 0, 0, extra)
    assert hip.read(address) == [5]


def test_a_graph_is_updated_only_by_one_of_its_own_length(hip):
    address, stream = hip.put(np.zeros(1, "u4")), hip.get("StreamCreate")
    result = np.zeros(1, "u8")

    def filling(*values):
        hip.call("StreamBeginCapture", stream)
        for value in values:
            hip.call("MemsetD32Async", address, value, 1, stream)
        hip.call("StreamGetCaptureInfo_v2", stream, result)
        assert result.view("i4")[0] == 1
        hip.call("StreamEndCapture", stream, result)
        return result.item()

    instance = hip.get("GraphInstantiateWithFlags", filling(1))
    longer = filling(2, 3)
    hip.call("GraphGetNodes", longer, 0, result)
    assert result.item() == 2
    assert hip.status("GraphExecUpdate", instance, longer, 0, result) == 910
    hip.call("GraphExecUpdate", instance, filling(4), 0, result)
    hip.call("GraphLaunch", instance, stream)
    assert hip.read(address) == [4]


def test_a_reference_over_pitched_memory_tells_its_resource(hip, module):
    start, pitch = np.zeros(1, "u8"), np.zeros(1, "u8")
    hip.call("MemAllocPitch", start, pitch, 8, 2, 4)
    assert pitch.item() == 256
    hip.call("MemcpyHtoD", start.item() + 256, TEXELS[1], 8)
    reference = hip.get("ModuleGetTexRef", module, b"reference")
    hip.call("TexRefSetFlags", reference, 2)  # normalized coordinates
    sides = struct.pack("QQII", 2, 2, FLOAT, 1)
    hip.call("TexRefSetAddress2D", reference, sides, start.item(), 256)
    assert hip.fetch(module, "fetch_bound", (0.75, 0.75)) == 4
    texture = ctypes.c_size_t.from_address(reference + 72).value
    told = hip.get("TexObjectGetResourceDesc", texture, dtype="V144")
    assert told == resource(3, start.item(), FLOAT, 1, 2, 2, 256)


def test_the_stack_has_a_limit_and_printf_has_none(hip):
    assert hip.get("DeviceGetLimit", 0) == 1024
    hip.call("DeviceSetLimit", 0, 4096)
    assert hip.get("DeviceGetLimit", 0) == 4096
    assert hip.status("DeviceSetLimit", 1, 4096) == 215
