"""Compiling modules with a ZLUDA build's offline compiler. No GPU is needed, and nothing runs."""
