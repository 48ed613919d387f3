"""What the race check makes of a memory instruction, and which kinds of access conflict."""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple


class AccessKind(Enum):
    LOAD = "load"
    STORE = "store"
    EARLIER_STORE = "earlier store"  # of the same value as the cell's last, in no order with it
    FREE = "free"
    ATOMIC_LOAD = "atomic load"
    ATOMIC_STORE = "atomic write"
    # In global memory. In shared memory, the first is like any atomic, and the others are plain.
    BLOCK_ATOMIC_STORE = "atomic write with the scope of a block"
    VOLATILE_LOAD = "volatile load"
    VOLATILE_STORE = "volatile store"


LOADS = (AccessKind.LOAD, AccessKind.ATOMIC_LOAD, AccessKind.VOLATILE_LOAD)
PLAIN_STORES = (AccessKind.STORE, AccessKind.EARLIER_STORE)
ATOMIC_STORES = (AccessKind.ATOMIC_STORE, AccessKind.BLOCK_ATOMIC_STORE)
SIGNALS = (*ATOMIC_STORES, AccessKind.VOLATILE_STORE)  # the writes that a thread can wait for
WRITES = (AccessKind.STORE, *SIGNALS)

CONFLICTS = {
    AccessKind.LOAD: WRITES,
    AccessKind.STORE: tuple(AccessKind),
    AccessKind.FREE: tuple(AccessKind),
    AccessKind.ATOMIC_LOAD: (AccessKind.STORE,),
    AccessKind.VOLATILE_LOAD: (AccessKind.STORE,),
    **dict.fromkeys(SIGNALS, (*PLAIN_STORES, AccessKind.LOAD)),
}
CONFLICTS_ACROSS_BLOCKS = {
    AccessKind.ATOMIC_STORE: (AccessKind.BLOCK_ATOMIC_STORE,),
    AccessKind.BLOCK_ATOMIC_STORE: ATOMIC_STORES,
}


class Semantics(NamedTuple):
    reading: AccessKind = AccessKind.LOAD
    writing: AccessKind = AccessKind.STORE
    acquires: bool = False
    releases: bool = False
    is_for_block: bool = False  # whether its scope ends with the block
    is_asynchronous: bool = False
    is_coherent: bool = True


_ATOMIC = Semantics(AccessKind.ATOMIC_LOAD, AccessKind.ATOMIC_STORE)


@lru_cache(maxsize=1024)
def semantics_of(opcode: str, is_shared: bool) -> Semantics:
    words = set(opcode.split("."))
    if "mbarrier" in words:
        if "init" in words:
            return Semantics()
        # Only a wait that succeeds acquires, and the instruction tells `Ordering` of that itself.
        releases = ".arrive" in opcode and "relaxed" not in words
        return _ATOMIC._replace(releases=releases, is_for_block=True)
    reads = not words & {"st", "red"}
    if words & {"atom", "red", "relaxed", "acquire", "release", "mmio"}:
        is_for_block = "cta" in words
        is_narrow = is_for_block and not is_shared
        return _ATOMIC._replace(
            writing=AccessKind.BLOCK_ATOMIC_STORE if is_narrow else AccessKind.ATOMIC_STORE,
            acquires=reads,
            releases=bool(words & {"release", "acq_rel"}),
            is_for_block=is_for_block,
        )
    if "volatile" not in words:
        return Semantics(is_asynchronous="cp" in words, is_coherent="nc" not in words)
    if is_shared:  # there, `volatile` is mostly a warp that counts on running in lockstep
        return Semantics(acquires=reads)
    return Semantics(AccessKind.VOLATILE_LOAD, AccessKind.VOLATILE_STORE, acquires=reads)
