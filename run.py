"""Use gpunet straight from a clone, with nothing but Python 3.11 or later.

    python run.py train [...]   any gpunet command
    python run.py test [...]    the tests, which also need g++
    python run.py lint          ruff, mypy and import-linter

The first call sets up .venv beside this file. Later ones reuse it until pyproject.toml changes.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
PROGRAMS = HOME / ("Scripts" if os.name == "nt" else "bin")


def install(extra: str) -> None:
    wanted = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamps = [HOME / f"installed-{name}-{wanted[:16]}" for name in (extra, "test")]
    if any(stamp.exists() for stamp in stamps):
        return
    print(f"Installing gpunet{f'[{extra}]' * bool(extra)} in {HOME} (once)", file=sys.stderr)
    venv.create(HOME, with_pip=True, symlinks=os.name != "nt")
    if extra == "test" and not any(HOME.glob("[lL]ib/**/site-packages/cupy_*.dist-info")):
        extra = "test,no-gpu"
    target = f".[{extra}]" if extra else "."
    pip = [str(PROGRAMS / "python"), "-m", "pip", "install", "--quiet", "--editable", target]
    subprocess.run(pip, cwd=ROOT, stdout=sys.stderr, check=True)
    stamps[0].touch()


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["test"]:
        checks = [["pytest", "--numprocesses", "auto", "--maxprocesses", "4", *arguments[1:]]]
    elif arguments == ["lint"]:
        checks = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]
    else:
        install({"export": "onnx", "plot": "plot"}.get("".join(arguments[:1]), ""))
        command = [str(PROGRAMS / "gpunet"), *arguments]
        if os.name != "nt":
            os.execv(command[0], command)  # so that signals reach it
        return subprocess.call(command)
    install("test")
    return max(subprocess.call([str(PROGRAMS / name), *rest], cwd=ROOT) for name, *rest in checks)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except subprocess.CalledProcessError:
        sys.exit("Error: the set-up failed; the messages above say why.")
