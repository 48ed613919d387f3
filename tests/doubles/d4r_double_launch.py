"""Part of the test double in host_driver.c: its objects as a launch for the cpu device."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_float, c_size_t

import numpy as np

from pytest_d4r import model
from pytest_d4r.devices.cpu.device import CpuDevice

MEMORY, TEXTURE, SURFACE, VARIABLE = 1, 2, 3, 4
LAYERED, CUBEMAP = 1, 4
LOWEST_STORED_ADDRESS = 1 << 40  # a lower one, as under Wine, cannot be told from plain data


def _words(*names):
    return [(name, c_size_t) for name in names]


class Array(Structure):
    _fields_ = _words("width", "height", "depth", "format", "channels", "flags", "pitch", "data")

    @property
    def shape(self):
        return model.ImageShape.of_array(
            (self.width, self.height, self.depth),
            self.channels,
            model.FORMATS[self.format],
            is_layered=bool(self.flags & LAYERED),
            is_cube=bool(self.flags & CUBEMAP),
        )


class Object(Structure):
    _fields_ = (
        *_words("kind", "key", "size"),
        ("array", POINTER(Array)),
        ("in_memory", Array),
        ("address", c_size_t * 3),
        *_words("filter", "flags"),
        ("border", c_float * 4),
        *_words("module"),
        ("name", c_char_p),
    )

    @property
    def symbol(self):
        return (self.name or b"").decode()


def _host(address, size):
    return np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8)


def _offsets_between(data, low, high):
    words = data[: data.size // 8 * 8].view(np.uint64)
    hits = np.flatnonzero((words >= low) & (words <= high))
    return [(8 * int(index), int(words[index]) - low) for index in hits]


class HostLaunch:
    """An allocation's index is its address, and any word with the value of one is a pointer."""

    def __init__(self, args, objects, count, module):
        every = (Object * count).from_address(objects)
        live = [each for each in every if each.kind and each.module in (0, module)]
        self._args = args
        self._memory = [each for each in live if each.kind in (MEMORY, VARIABLE)]
        self._images = [each for each in live if each.kind in (TEXTURE, SURFACE)]
        self._offsets = {}
        for number, image in enumerate(self._images):
            found = _offsets_between(np.frombuffer(args, np.uint8), image.key, image.key)
            offsets = tuple(offset for offset, _ in found)
            self._offsets[image.key] = offsets or (model.FIRST_INDIRECT + number,)
        self._used = set()  # the images whose handles are stored in memory
        self.pointers = self._pointers_in(np.frombuffer(args, np.uint8), self._memory)

    def run(self, module, kernel, grid, block, shared_bytes):
        allocations = tuple(map(self._allocation, self._memory))
        images = [each for each in self._images if self._is_reachable(each)]
        surfaces = [each for each in images if each.kind == SURFACE]
        launch = model.Launch(
            module,
            kernel,
            grid,
            block,
            shared_bytes,
            self._args,
            allocations=allocations,
            pointers=self.pointers,
            textures=tuple(self._texture(each) for each in images if each.kind == TEXTURE),
            surfaces=tuple(map(self._surface, surfaces)),
        )
        outputs = CpuDevice().run(launch)
        for address, data in outputs.allocations.items():
            _host(address, data.size)[:] = data
        for surface in surfaces:
            data = outputs.surfaces[self._offsets[surface.key][0]]
            _host(surface.array.contents.data, data.size)[:] = data

    def _is_reachable(self, image):
        is_argument = self._offsets[image.key][0] < model.FIRST_INDIRECT
        return is_argument or image.name or image.key in self._used

    def _pointers_in(self, data, targets):
        return tuple(
            model.Pointer(offset, target.key, delta)
            for target in targets
            for offset, delta in _offsets_between(data, target.key, target.key + target.size)
        )

    def _allocation(self, memory):
        data = _host(memory.key, memory.size)
        high = [each for each in self._memory if each.key >= LOWEST_STORED_ADDRESS]
        handles = []
        for image in self._images:
            for offset, _ in _offsets_between(data, image.key, image.key):
                handles.append(model.Handle(offset, self._offsets[image.key][0]))
                self._used.add(image.key)
        return model.Allocation(
            memory.key,
            memory.key,
            model.Blob.of(data),
            symbol=memory.symbol,
            pointers=self._pointers_in(data, high),
            handles=tuple(handles),
            may_gain_pointers=bool(high),
        )

    def _texture(self, texture):
        u, v, w = texture.address
        sampler = model.Sampler(
            (u, v), texture.filter, texture.flags, address_w=w, border=tuple(texture.border)
        )
        if texture.array:
            array = texture.array.contents
            data = model.Blob.of(_host(array.data, array.shape.size))
            window = None
        else:
            array = texture.in_memory
            data = model.Blob.of(b"")
            owner = next(each for each in self._memory if 0 <= array.data - each.key < each.size)
            window = model.Window(owner.key, array.data - owner.key, array.pitch)
        offsets = self._offsets[texture.key]
        return model.Texture(offsets, array.shape, data, sampler, window, texture.symbol)

    def _surface(self, surface):
        array = surface.array.contents
        before = model.Blob.of(_host(array.data, array.shape.size))
        offsets = self._offsets[surface.key]
        return model.Surface(offsets, array.shape, before=before, reference=surface.symbol)
