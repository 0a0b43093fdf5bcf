"""The CPU back end, on NumPy."""
