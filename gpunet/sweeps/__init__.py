"""Many runs at once: on the cores of a machine, side by side on a GPU, or on a Dask cluster."""
