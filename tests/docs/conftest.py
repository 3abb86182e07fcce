"""For running the commands that the docs show, as typed, outside the checkout.

The project is built and installed into a new environment. Only its dependencies are borrowed from
the present one, as they are several gigabytes.
"""

import os
import shutil
import site
import subprocess
import sys

import pytest

from helpers import ROOT

PROJECT = ["pyproject.toml", "README.md", "sfda_engine", "plugins", "examples"]


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    for name in PROJECT:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    subprocess.run([sys.executable, "-m", "venv", folder / ".venv"], check=True)
    (packages,) = (folder / ".venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


@pytest.fixture(scope="session")
def shell(clone):
    """Runs a script in a folder, with the project installed and its environment active."""
    variables = os.environ | {"PATH": f"{clone}/.venv/bin{os.pathsep}{os.environ['PATH']}"}

    def shell(script, folder):
        command = ["bash", "-ec", script]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    shell("git init -q && git add pyproject.toml README.md sfda_engine plugins", clone)
    shell("git -c user.name=test -c user.email=test@example.com commit -qm test", clone)
    shell(f"pip install -q git+{clone.as_uri()}", clone)
    return shell


@pytest.fixture(scope="module")
def workplace(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workplace")
    shutil.copytree(clone / "examples", folder / "examples")
    return folder
