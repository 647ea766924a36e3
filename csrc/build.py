"""Compiles the CUDA library. setuptools uses the commands here; `python csrc/build.py` rebuilds it
in place.

LIGHTNING_SP24_NVCC names a compiler to use instead of the pinned one.
LIGHTNING_SP24_NO_CUDA=1 installs the package without the library.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = Path(__file__).resolve().parent
FLAGS = [
    "-std=c++20",
    "-O3",
    "-lineinfo",
    f"-I{SOURCES}",
    "--compress-mode=size",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage",
]
HOPPER = ["-gencode=arch=compute_90a,code=sm_90a"]
# The PTX serves later GPUs. sm_90 has its own code for its fused add-and-maximum instruction.
PORTABLE = [
    "-gencode=arch=compute_80,code=[sm_80,compute_80]",
    "-gencode=arch=compute_90,code=sm_90",
]
WITHOUT_CUDA = "or set LIGHTNING_SP24_NO_CUDA=1 to install with the reference backend only"


def reason_not_to_build() -> str | None:
    if os.environ.get("LIGHTNING_SP24_NO_CUDA") == "1":
        return "LIGHTNING_SP24_NO_CUDA is set"
    return None if sys.platform == "linux" else f"the kernels are not built on {sys.platform}"


def find_nvcc() -> Path:
    if chosen := os.environ.get("LIGHTNING_SP24_NVCC"):
        if found := shutil.which(chosen):
            return Path(found)
        raise SystemExit(f"LIGHTNING_SP24_NVCC names {chosen}, which is not a program")
    try:
        pinned = importlib.metadata.distribution("nvidia-cuda-nvcc")
        return Path(str(pinned.locate_file("nvidia/cu13/bin/nvcc")))
    except importlib.metadata.PackageNotFoundError:
        if found := shutil.which("nvcc"):
            return Path(found)
    raise SystemExit(f"nvcc was not found. Name one in LIGHTNING_SP24_NVCC, {WITHOUT_CUDA}.")


def compile_library(target: Path, scratch: Path, reuse_objects: bool = False) -> None:
    nvcc = find_nvcc()
    if not (os.environ.get("NVCC_CCBIN") or shutil.which("g++")):
        raise SystemExit(f"nvcc needs g++, which was not found. Install it, {WITHOUT_CUDA}.")
    scratch.mkdir(parents=True, exist_ok=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    shared_inputs = [path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cuh", ".py")]

    def compile_one(source: Path) -> Path:
        result = scratch / f"{source.parent.name}_{source.stem}.o"
        changed = max(path.stat().st_mtime for path in (source, *shared_inputs))
        if not (reuse_objects and result.exists() and result.stat().st_mtime > changed):
            targets = HOPPER if source.stem.endswith("sm90") else PORTABLE
            subprocess.run([nvcc, *FLAGS, *targets, "-c", source, "-o", result], check=True)
        return result

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sorted(SOURCES.rglob("*.cu"))))
    # The pinned toolkit keeps its libraries in lib, where nvcc does not look.
    link = ["-shared", f"-L{nvcc.parents[1] / 'lib'}", "-Xlinker=--exclude-libs=ALL"]
    subprocess.run([nvcc, *link, *objects, "-o", target], check=True)


class BuildLibrary(build_ext):
    """Builds a plain shared library, which links neither Python nor torch."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if reason := reason_not_to_build():
            self.warn(f"lightning_sp24 installs with the reference backend only: {reason}")
            self.extensions = []

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extensions(self) -> None:
        for extension in self.extensions:
            compile_library(Path(self.get_ext_fullpath(extension.name)), Path(self.build_temp))


class BuildPackages(build_py):
    """Discovery finds the callbacks through a symlink, which sdists and zip archives lose."""

    def finalize_options(self) -> None:
        discovered = self.distribution.packages or []
        self.distribution.packages = sorted({*discovered, "lightning_sp24.callbacks"})
        super().finalize_options()


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    root = SOURCES.parent
    compile_library(root / "lightning_sp24/libsp24.so", root / "build/objects", reuse_objects=True)
