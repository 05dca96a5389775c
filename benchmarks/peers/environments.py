"""Other libraries run in environments of their own, since their pins conflict with this package's."""

import subprocess
import venv
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_INSTALLS = {
    "scope-rl": [["scope-rl==0.2.1"]],
    "d3rlpy": [["d3rlpy==2.8.1"]],
    "mushroom-rl": [
        ["--no-deps", "mushroom-rl==1.10.2"],
        ["joblib", "matplotlib", "opencv-python-headless", "pygame", "scikit-learn", "torch", "tqdm"],
    ],
}


def python_of(peer: str) -> Path:
    """Installs it the first time."""
    folder = _ROOT / "build" / "peers" / peer
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists():
        venv.create(folder, with_pip=True)
        for install in _INSTALLS[peer]:
            pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
            subprocess.run([*pip, "--constraint", _ROOT / "constraints.txt", *install], check=True)
        done.touch()
    return python


def script(name: str) -> Path:
    return Path(__file__).with_name(name)
