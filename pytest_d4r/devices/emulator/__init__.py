"""An emulated AMD GPU. It runs RDNA3 and RDNA4 machine code, with waves as NumPy lanes."""
