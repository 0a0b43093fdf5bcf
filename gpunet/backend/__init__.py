"""Where arrays live, and the few primitives that differ between NumPy and CuPy."""
