"""The built wheel, installed away from the checkout, and the examples run on it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def output_of(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the installed packages under site/, and a copy of the examples."""
    folder = tmp_path_factory.mktemp("wheel")
    output_of("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    options = "--no-deps", "--no-index", "--no-compile", "--target", folder / "site"
    output_of("-m", "pip", "install", *options, *folder.glob("*.whl"))
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("prepared"))
    return folder


def installed(folder, *arguments):
    return output_of(*arguments, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder / "site"), "PYTHONUTF8": "1"})


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.glob("turnpack*/**/*") if path.is_file())
    return {path for path in found if path.suffix != ".pyc" and not path.parts[0].endswith(".dist-info")}


def test_the_wheel_holds_both_packages_whole_with_their_types(folder):
    assert files_in(folder / "site") == files_in(ROOT / "lib") | files_in(ROOT / "adapters")
    assert {Path("turnpack/py.typed"), Path("turnpack_adapters/py.typed")} < files_in(folder / "site")
    assert installed(folder, "-c", "import turnpack; print(turnpack.__file__)").startswith(str(folder))


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("examples/demo.py", "'The birch.<|im_end|>'"),
        ("examples/chain.py", "Answer plainly."),
        ("examples/resume.py", "equal the unbroken run: True"),
        ("site/bin/turnpack stats examples/recipe.yaml --html report.html", "straggler ratio"),
    ],
)
def test_an_example_runs_on_the_installed_wheel(folder, command, printed):
    assert printed in installed(folder, *command.split())


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_imports_only_public_modules(path):
    private = r"^\s*(from|import) (tests|benchmarks|turnpack\.|turnpack_adapters[\w.]*\._)"
    assert not re.search(private, path.read_text("utf-8"), re.MULTILINE)
