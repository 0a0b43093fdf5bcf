"""The `gpunet` command. Each module is one subcommand, or a helper for several.

A subcommand imports the library inside its function, so that `--help` waits for nothing.
"""
