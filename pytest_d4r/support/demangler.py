"""The program that `cxx.demangle` starts: it answers each line with that name demangled.

The demangler has no limit of its own, so a name that expands too far ends this process.
"""

import faulthandler
import sys

import pycxxfilt

_MEMORY_BYTES = 64 << 20  # beyond what it starts with
_SECONDS = 10  # for Windows, where memory is not capped


def _cap_memory() -> None:
    if sys.platform == "linux":
        import resource

        with open("/proc/self/statm", "rb") as pages:
            most = int(pages.read().split()[0]) * resource.getpagesize() + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _serve(longest: int) -> None:
    _cap_memory()
    for line in sys.stdin:
        faulthandler.dump_traceback_later(_SECONDS, exit=True)
        try:
            plain = pycxxfilt.itanium_demangle(line.strip()) or ""
        except ValueError:
            plain = ""
        faulthandler.cancel_dump_traceback_later()
        print(plain if len(plain) <= longest else "", flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
