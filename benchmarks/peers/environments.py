"""Other libraries run in environments of their own, since their pins conflict with this package's."""

import json
import subprocess
import venv
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def run_peer(script: str, installs: list[list[str]], *arguments: object) -> dict:
    """The JSON on the last line that a script of this folder prints. pip gets each of `installs` once."""
    folder = _ROOT / "build" / "peers" / Path(script).stem
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists():
        venv.create(folder, with_pip=True)
        for install in installs:
            pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
            subprocess.run([*pip, "--constraint", _ROOT / "constraints.txt", *install], check=True)
        done.touch()
    command = [python, Path(__file__).with_name(script), *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
