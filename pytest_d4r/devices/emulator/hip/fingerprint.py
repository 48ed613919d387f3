"""Digests of all that a launch depends on, for one that the emulator cannot judge.

If two builds give the same digests, any GPU does the same for both. The calls before a launch count
by what they left for the kernel to see: its arguments, and all memory that can be reached from
them and from its module's variables. Addresses differ from process to process, so a word that
points into a block counts as that block's number and an offset. A digest may differ where nothing
does, but is never equal where something differs.
"""

from collections.abc import Sequence

import numpy as np

from pytest_d4r.devices.emulator.code_object import Kernel
from pytest_d4r.devices.emulator.hip.memory import bytes_at
from pytest_d4r.devices.emulator.hip.runtime import Runtime
from pytest_d4r.model import Array
from pytest_d4r.support.digests import digest

# s_getpc_b64 in both generations. Only through it does code find another function, or data.
_GET_PC = 0xBE80_4700
_ALL_BUT_ITS_REGISTER = 0xFF80_FF00
_DISTANCE_TO_CODE = slice(16, 24)  # in a kernel's descriptor


def code_digest(kernel: Kernel, file_digest: str) -> str:
    """Of the kernel alone if it reaches nothing else, so that a change to its neighbour is none."""
    words = np.frombuffer(kernel.code, np.uint32, len(kernel.code) // 4)
    if not len(words) or (words & _ALL_BUT_ITS_REGISTER == _GET_PC).any():
        return digest(kernel.name, file_digest)
    descriptor = bytearray(kernel.descriptor)
    del descriptor[_DISTANCE_TO_CODE]
    return digest(kernel.code, descriptor, repr(kernel.metadata))


def data_digest(hip: Runtime, arguments: bytes, roots: Sequence[int]) -> str:
    numbers = {address: number for number, address in enumerate(dict.fromkeys(roots))}
    queue = list(numbers)
    starts = np.array(hip.starts, np.uint64)
    sizes = np.array([hip.blocks[start].size for start in hip.starts], np.uint64)

    def without_addresses(data: Array) -> str:
        words = data[: len(data) // 8 * 8].view(np.uint64)
        if not len(starts):
            return digest(data)
        suspects = (words >= starts[0]) & (words <= starts[-1] + sizes[-1])
        if hip.descriptors:
            suspects |= np.isin(words, np.array(list(hip.descriptors), np.uint64))
        pointers = []
        for place in np.flatnonzero(suspects).tolist():
            # The first word of an image's descriptor holds its address beside other fields.
            address, rest = hip.descriptors.get(int(words[place]), (int(words[place]), 0))
            index = int(np.searchsorted(starts, np.uint64(address), "right")) - 1
            start = int(starts[index])
            if 0 <= address - start <= sizes[index]:
                if start not in numbers:
                    numbers[start] = len(numbers)
                    queue.append(start)
                pointers.append((place, numbers[start], address - start, rest))
        if pointers:
            data = data.copy()
            data[: words.nbytes].view(np.uint64)[[each[0] for each in pointers]] = 0
        return digest(data, repr(pointers))

    digests = [without_addresses(np.frombuffer(arguments, np.uint8))]
    for start in queue:  # which grows meanwhile
        digests.append(without_addresses(bytes_at(hip, start, hip.blocks[start].size)))
    return digest(*digests)
