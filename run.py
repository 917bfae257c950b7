"""Set up a virtual environment with pip alone, then run something in it.

python run.py demo     a benign request, then a mild jailbreak without and with the defense
python run.py test     the tests; further arguments go to pytest
python run.py setup    only the installation, with every extra
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TASKS = {
    "demo": ("local", ["-m", "evodefense", "demo"]),
    "test": ("dev", ["-m", "pytest"]),
    "setup": ("dev", ["-c", ""]),
}


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("EvoDefense needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, command = TASKS[sys.argv[1]]
    home = ROOT / ".venv"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    pins = (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes()
    installed = home / f"installed-{extra}-{hashlib.sha256(pins).hexdigest()[:12]}"
    if not installed.exists():
        venv.create(home, with_pip=True)
        install = [
            "-m",
            "pip",
            "install",
            "--no-compile",
            "-c",
            "constraints.txt",
            "-e",
            f".[{extra}]",
        ]
        if subprocess.call([python, *install], cwd=ROOT):
            sys.exit("The installation failed; pip's message is above.")
        installed.touch()
    return subprocess.call([python, *command, *sys.argv[2:]], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
