"""Arithmetic on arrays, to the bit. It uses only operations that IEEE 754 fixes on every host."""
