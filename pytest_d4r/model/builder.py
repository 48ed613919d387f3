"""Makes a launch out of plain values, with addresses and handles of its own choosing."""

from collections import defaultdict
from dataclasses import replace

from pytest_d4r.model.blobs import Array, Blob
from pytest_d4r.model.launch import (
    FIRST_INDIRECT,
    Allocation,
    Handle,
    Launch,
    Module,
    Pointer,
    Region,
    Sampler,
    Surface,
    Texture,
    Window,
)
from pytest_d4r.model.relocation import WORD, put_word
from pytest_d4r.model.texels import ImageShape

_FIRST_BASE = 0x7F00_0000_0000
_BASE_STEP = 1 << 35  # more than the largest allocation
_DEFAULT_SAMPLER = Sampler()


def address_of(allocation: int, delta: int = 0) -> int:
    """The address that a built launch has for a byte of an allocation."""
    return _FIRST_BASE + allocation * _BASE_STEP + delta


class LaunchBuilder:
    """Each `add_` method returns a number, by which the other methods know what it added.

    The `pass_` methods fill in the arguments, and the `store_` methods write into allocations.
    """

    def __init__(self) -> None:
        self._args = bytearray()
        self._pointers: list[Pointer] = []
        self._allocations: list[Allocation] = []
        self._images: list[Texture | Surface] = []
        self._stored_pointers: dict[int, list[Pointer]] = defaultdict(list)
        self._stored_images: dict[int, dict[int, int]] = defaultdict(dict)

    def add_buffer(
        self,
        data: bytes | Array,
        *,
        name: str = "",
        regions: tuple[Region, ...] = (),
        symbol: str = "",
        may_gain_pointers: bool = False,
    ) -> int:
        """With a `symbol`, it is that variable of the module."""
        index = len(self._allocations)
        allocation = Allocation(
            index=index,
            base=address_of(index),
            before=Blob.of(data),
            regions=regions,
            name=name,
            symbol=symbol,
            may_gain_pointers=may_gain_pointers,
        )
        self._allocations.append(allocation)
        return index

    def add_texture(
        self,
        shape: ImageShape,
        texels: bytes | Array | Window,
        sampler: Sampler = _DEFAULT_SAMPLER,
        *,
        reference: str = "",
    ) -> int:
        if isinstance(texels, Window):
            texture = Texture((), shape, Blob.of(b""), sampler, window=texels)
        else:
            texture = Texture((), shape, Blob.of(texels), sampler)
        self._images.append(replace(texture, reference=reference))
        return len(self._images) - 1

    def add_surface(
        self,
        shape: ImageShape,
        texels: bytes | Array | None = None,
        *,
        name: str = "",
        reference: str = "",
    ) -> int:
        before = None if texels is None else Blob.of(texels)
        self._images.append(Surface((), shape, before=before, name=name, reference=reference))
        return len(self._images) - 1

    def pass_bytes(self, offset: int, value: bytes) -> None:
        end = offset + len(value)
        self._args = self._args.ljust(end, b"\0")
        self._args[offset:end] = value

    def pass_pointer(self, offset: int, allocation: int, delta: int = 0) -> None:
        self._pointers.append(Pointer(offset, allocation, delta))
        self.pass_bytes(offset, address_of(allocation, delta).to_bytes(WORD, "little"))

    def pass_image(self, offset: int, image: int) -> None:
        known = self._images[image]
        self._images[image] = replace(known, offsets=(*known.offsets, offset))
        self.pass_bytes(offset, _handle_of(image).to_bytes(WORD, "little"))

    def store_pointer(self, holder: int, offset: int, allocation: int, delta: int = 0) -> None:
        self._stored_pointers[holder].append(Pointer(offset, allocation, delta))

    def store_image(self, holder: int, offset: int, image: int) -> None:
        self._stored_images[holder][offset] = image

    def build(
        self,
        module: Module,
        kernel: str,
        *,
        grid: tuple[int, int, int] = (1, 1, 1),
        block: tuple[int, int, int] = (1, 1, 1),
        shared_bytes: int = 0,
        args_bytes: int = 0,
    ) -> Launch:
        """`args_bytes` is needed only where the arguments end in padding."""
        images = [
            image if image.offsets else replace(image, offsets=(FIRST_INDIRECT + number,))
            for number, image in enumerate(self._images)
        ]
        return Launch(
            module=module,
            kernel=kernel,
            grid=grid,
            block=block,
            shared_bytes=shared_bytes,
            args=bytes(self._args.ljust(args_bytes, b"\0")),
            allocations=tuple(self._with_stored(each, images) for each in self._allocations),
            pointers=tuple(self._pointers),
            textures=tuple(each for each in images if isinstance(each, Texture)),
            surfaces=tuple(each for each in images if isinstance(each, Surface)),
        )

    def _with_stored(self, allocation: Allocation, images: list[Texture | Surface]) -> Allocation:
        pointers = self._stored_pointers[allocation.index]
        held = self._stored_images[allocation.index]
        if not pointers and not held:
            return allocation
        data = allocation.before.array.copy()
        for pointer in pointers:
            put_word(data, pointer.offset, address_of(pointer.allocation, pointer.delta))
        for offset, image in held.items():
            put_word(data, offset, _handle_of(image))
        return replace(
            allocation,
            before=Blob.of(data),
            pointers=tuple(sorted(pointers, key=lambda pointer: pointer.offset)),
            handles=tuple(Handle(offset, images[image].offset) for offset, image in held.items()),
        )


def _handle_of(image: int) -> int:
    return image + 1  # 0 stands for no image
