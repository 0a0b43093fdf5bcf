"""The gpunet command on the emulated GPU: python tests/emulator/launcher.py train --device gpu"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

    from gpunet_cli.main import main

    from emulator import installed

    with installed():
        main(prog_name="gpunet")
