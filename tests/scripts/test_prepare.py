"""The set-up of scripts/demo.sh and scripts/test.sh, on a tiny project with tiny packages and no index."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

from tests.equipment import ROOT

PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
# It hands pip a finished wheel, so that no build tool is needed.
BACKEND = """
import importlib.util, shutil
def build_editable(folder, *_, **__):
    assert not importlib.util.find_spec("helper"), "the build sees the user's packages"
    return shutil.copy("project-1-py3-none-any.whl", folder).rpartition("/")[2]
build_wheel = build_editable
"""
NEEDS = ["helper>=2", "paddlepaddle; extra == 'cpu'", "linter; extra == 'dev'"]
REPORT = "import helper, paddle, torch; print(helper.VERSION, paddle.VERSION, torch.VERSION)"


def write_wheel(folder, name, version, module, needs=()):
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in ("build", "cpu", "dev")]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{module}/__init__.py", f"VERSION = {version!r}\ndef get_device(): return 'cpu'\n")
        wheel.writestr(f"{info}/METADATA", "\n".join([*metadata, *(f"Requires-Dist: {need}" for need in needs)]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


class Machine:
    """A user's Python, a clone, and a folder of wheels that is pip's only source."""

    def __init__(self, folder):
        self.user, self.clone, self.wheels = (folder / name for name in ("user", "a clone", "wheels"))
        for path in self.clone / "scripts", self.clone / "paddle_moe", self.wheels:
            path.mkdir(parents=True)
        venv.create(self.user)
        shutil.copy(ROOT / "scripts/prepare.py", self.clone / "scripts")
        (self.clone / "pyproject.toml").write_text(PROJECT)
        (self.clone / "backend.py").write_text(BACKEND)
        (self.clone / "paddle_moe/__init__.py").touch()
        (self.clone / "paddle_moe/build.py").write_text("def find_nvcc(): pass")
        write_wheel(self.clone, "project", "1", "project", NEEDS)
        for name, version in ("helper", "1"), ("helper", "2"), ("linter", "1"), ("torch", "2.13.0+cpu"), ("torch", "3"):
            write_wheel(self.wheels, name, version, name)
        write_wheel(self.wheels, "paddlepaddle", "3.3", "paddle")
        write_wheel(self.wheels, "paddlepaddle_gpu", "3.4", "paddle")
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))}
        self.variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheels)}

    def user_installs(self, *requirements):
        command = [sys.executable, "-m", "pip", "--python", self.user / "bin/python", "install", "-q", *requirements]
        subprocess.run(command, env=self.variables, check=True)

    def user_s_files(self):
        return {path: path.read_bytes() for path in self.user.rglob("*") if path.is_file() and path.suffix != ".pyc"}

    def prepare(self):
        command = [self.user / "bin/python", self.clone / "scripts/prepare.py", "tests", "-c", REPORT]
        done = subprocess.run(command, env=self.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split(), done.stderr


def test_the_set_up_uses_what_the_user_has_and_changes_none_of_it(tmp_path):
    machine = Machine(tmp_path)
    before = machine.user_s_files()
    assert machine.prepare()[0] == ["2", "3.3", "2.13.0+cpu"]
    assert machine.prepare()[1] == ""  # There is nothing left to do.
    assert machine.user_s_files() == before

    machine.user_installs("paddlepaddle-gpu", "helper==1", "torch==3")
    before = machine.user_s_files()
    assert machine.prepare()[0] == ["2", "3.4", "3"]
    assert machine.user_s_files() == before

    (machine.clone / "pyproject.toml").write_text(PROJECT + "# changed\n")
    progress = machine.prepare()[1]
    assert "Installing" in progress and "Making" not in progress
