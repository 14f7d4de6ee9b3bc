"""Makes the environments of the package's tests, and runs commands in them."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# torch and what only it needs: over 5 GB, most of it CUDA's.
_TORCH_PREFIXES = ("torch", "functorch", "triton", "nvidia", "cuda", "sympy", "mpmath", "networkx")


def run(*command, cwd, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def clone_into(folder):
    """Return a clone, which has only what is committed."""
    run("git", "clone", ROOT, "clone", cwd=folder)
    return folder / "clone"


def make_environment(folder):
    """Make an environment with nothing in it, or keep the one that is there, and return its `bin` folder."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=ROOT)
    return folder / "bin"


def pip(programs, *arguments, cwd):
    return run(sys.executable, "-m", "pip", "--python", programs / "python", *arguments, cwd=cwd)


def borrow_torch(programs):
    """Link this environment's torch into another, where pip then finds it installed."""
    (borrowed := programs.parent / "borrowed").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.startswith(_TORCH_PREFIXES):
            (borrowed / path.name).symlink_to(path)
    [packages] = programs.parent.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
