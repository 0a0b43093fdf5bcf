"""Where gpunet keeps downloaded data sets, compiled code and its verdicts on GPU kernels."""

import os
import sys
from pathlib import Path


def folder() -> Path:
    """$GPUNET_CACHE, or else `gpunet` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("GPUNET_CACHE"):
        return Path(chosen).expanduser()
    if sys.platform == "win32":
        caches = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        caches = "~/Library/Caches"
    else:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(caches).expanduser() / "gpunet"
