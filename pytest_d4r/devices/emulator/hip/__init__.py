"""AMD's HIP runtime for the emulated GPU, on which a Linux build of ZLUDA runs unchanged.

    ZLUDA ─► libamdhip64 (stubs.py) ─► Runtime (server.py and the calls) ─► the emulator

The library holds no logic: each of its functions hands over its name and its arguments. In a driver
worker they go straight to Python, and in a captured program over a socket.

The calls follow clr, the source of the real runtime, as it is in ROCm 7. That includes what it
refuses or leaves out, since a build that leans on more than the real one gives must fail here too.
"""
