"""Importing, building and finding the library. `check_install.py` covers the full wheel."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lightning_sp24 import Sparse24Linear
from lightning_sp24.backends import library

ROOT = Path(__file__).parents[1]
OPTIONAL = ("lightning", "pytorch_lightning", "transformers", "accelerate", "matplotlib")


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, **options)


def test_importing_needs_no_trainer_and_starts_no_cuda():
    script = f"""
import sys, pytest, torch
from lightning_sp24 import *
import lightning_sp24, lightning_sp24.__main__

assert not sys.modules.keys() & {OPTIONAL}
assert not torch.cuda.is_initialized()
assert lightning_sp24.backends.library.load.cache_info().currsize == 0

sys.modules.update(dict.fromkeys({OPTIONAL}))  # as if they were not installed
assert Sparse24Linear(8, 8)(torch.ones(8)).shape == (8,)
with pytest.raises(ImportError, match="pip install lightning"):
    lightning_sp24.Sparse24Callback
with pytest.raises(ImportError, match="pip install transformers"):
    lightning_sp24.Sparse24TrainerCallback
with pytest.raises(SystemExit, match="0"):
    lightning_sp24.cli.main(["--help"])
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stdout


@pytest.fixture
def source(tmp_path):
    """The checkout as a zip archive has it: without the symlink to the callbacks."""
    folder = tmp_path / "source"
    ignore = shutil.ignore_patterns("*.so", "__pycache__", "callbacks")
    for name in ("lightning_sp24", "callbacks", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignore)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(source, **environment):
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    return python("-c", script, cwd=source, **environment)


def test_an_install_without_cuda_code_works_and_says_so(source, tmp_path):
    (source / "lightning_sp24/added_later").mkdir()
    (source / "lightning_sp24/added_later/__init__.py").touch()
    build = build_wheel(source, LIGHTNING_SP24_NO_CUDA="1", LIGHTNING_SP24_NVCC="absent")
    assert "reference backend only" in build.stdout
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(tmp_path / "site")
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"lightning_sp24"}
    assert "lightning_sp24/callbacks/huggingface.py" in names
    assert "lightning_sp24/added_later/__init__.py" in names
    assert not any(name.endswith(".so") for name in names)

    # pip hides a build's output, so the first use has to say it again.
    script = "import torch, lightning_sp24 as s; s.Sparse24Linear(8, 8)(torch.ones(8))"
    use = python("-c", script, cwd=tmp_path / "site")
    assert use.returncode == 0, use.stdout
    assert str(tmp_path / "site") in use.stdout
    assert "using its reference backend" in use.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the library is built on Linux only")
def test_a_missing_compiler_stops_the_build(source):
    build = build_wheel(source, LIGHTNING_SP24_NO_CUDA="0", LIGHTNING_SP24_NVCC="absent")
    assert build.returncode != 0
    assert "LIGHTNING_SP24_NVCC names absent" in build.stdout


RECORDING_NVCC = """#!/bin/sh
[ "$1" = --version ] && exec echo "$RELEASE"
while [ $# -gt 0 ]; do
    case $1 in -c) source=${2##*/}; echo "$source" ;; -o) touch "$2" ;; esac
    shift
done
[ "$source" != "${FAILS_ON:-none}" ]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the library is built on Linux only")
def test_a_build_compiles_only_what_has_changed(source, tmp_path):
    (nvcc := tmp_path / "nvcc").write_text(RECORDING_NVCC)
    nvcc.chmod(0o755)
    settings = {"LIGHTNING_SP24_NVCC": str(nvcc), "LIGHTNING_SP24_NO_CUDA": "0"}
    settings |= {"LIGHTNING_SP24_OBJECTS": str(tmp_path / "objects"), "NVCC_CCBIN": "g++"}
    kernels = sorted(source.glob("csrc/**/*.cu"))
    everything = sorted(kernel.name for kernel in kernels)

    def compiled(build):
        return sorted(line for line in build.stdout.splitlines() if line in everything)

    def rebuild(**environment):
        return compiled(python("csrc/build.py", cwd=source, **settings | environment))

    assert rebuild() == everything
    elsewhere = shutil.copytree(source, tmp_path / "elsewhere", copy_function=shutil.copy)
    wheel = build_wheel(elsewhere, **settings)
    assert (wheel.returncode, compiled(wheel)) == (0, []), wheel.stdout

    kernels[0].write_text("// edited")
    assert rebuild(FAILS_ON=kernels[0].name) == [kernels[0].name]
    assert rebuild() == [kernels[0].name]
    (source / "csrc/api.h").write_text("// edited")
    assert rebuild() == everything
    assert rebuild(RELEASE="another") == everything
    assert len([*(tmp_path / "objects").iterdir()]) == len(kernels)


def test_the_lock_pins_every_dependency_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    for wanted in (Requirement(line) for lines in lists for line in lines):
        name = canonicalize_name(wanted.name)
        versions = [str(pin.specifier).removeprefix("==") for pin in pins if pin.name == name]
        is_locked = versions and all(version in wanted.specifier for version in versions)
        assert is_locked or name == "lightning-sp24", f"{wanted} is not locked: run `make lock`"


@pytest.fixture
def library_file(tmp_path, monkeypatch):
    """The only place where the loader will find a library."""
    name = "libsp24_under_test.so"
    (tmp_path / "lightning_sp24").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(library, "FILE_NAME", name)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    return tmp_path / "lightning_sp24" / name


def test_a_missing_library_says_how_to_build_it(library_file):
    with pytest.raises(library.LibraryError, match=r"no CUDA library.*pip install \."):
        library.load()


def test_a_damaged_library(library_file):
    library_file.write_text("not a library")
    with pytest.raises(library.LibraryError, match=r"cannot be loaded.*pip install \."):
        library.load()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_of_another_version(library_file):
    code = b"int sp24_interface_version(void) { return 9999; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library_file], input=code, check=True)
    with pytest.raises(library.LibraryError, match=r"version 9999.*pip install \."):
        library.load()


def test_no_kernel_traps():
    """The compiler puts a trap, with no warning, where it takes the code for undefined."""
    packages = distributions(name="nvidia-cuda-cuobjdump")
    tools = [file for package in packages for file in package.files if file.name == "cuobjdump"]
    if not tools:
        pytest.skip("needs nvidia-cuda-cuobjdump")
    ptx = subprocess.check_output([tools[0].locate(), "-ptx", library.load()._name], text=True)
    assert "sp24_activation_kernel" in ptx
    assert "trap;" not in ptx


@pytest.mark.gpu
def test_a_gpu_without_the_library_raises_instead_of_running_slowly(library_file, undecided):
    options = {"device": "cuda", "dtype": torch.bfloat16}
    x = torch.ones(8, **options)
    with pytest.raises(library.LibraryError, match="backend='reference'"):
        Sparse24Linear(8, 8, **options)(x)
    assert Sparse24Linear(8, 8, backend="reference", **options)(x).shape == (8,)
