"""Compiles the CUDA library. setuptools uses the commands here; `python csrc/build.py` rebuilds it
in place.

LIGHTNING_SP24_NVCC names a compiler to use instead of the pinned one.
LIGHTNING_SP24_NO_CUDA=1 installs the package without the library.
LIGHTNING_SP24_OBJECTS names a folder that keeps the compiled objects from one build to the next.
"""

import hashlib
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
    "--compress-mode=size",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage",
]
HOPPER = ["-gencode=arch=compute_90a,code=sm_90a"]
# sm_90 has its own code for its fused add-and-maximum instruction. The driver compiles its PTX for
# Blackwell and later GPUs, which compute_80's would leave to convert FP8 in software.
PORTABLE = [
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]
# Ada runs sm_80's code, and needs its own only to write the operands of dense FP8 GEMMs.
ADA = ["-gencode=arch=compute_89,code=sm_89"]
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


def describe_shared_inputs(nvcc: Path) -> bytes:
    """What every object depends on. It has no path or time, so a copy of the sources matches."""
    version = subprocess.check_output([nvcc, "--version"])
    settings = [os.environ.get(f"NVCC_{key}") for key in ("CCBIN", "PREPEND_FLAGS", "APPEND_FLAGS")]
    headers = {
        path.relative_to(SOURCES).as_posix(): path.read_bytes()
        for path in sorted(SOURCES.rglob("*"))
        if path.suffix in (".h", ".cuh")
    }
    return repr((version, FLAGS, settings, headers)).encode()


def targets_of(source: Path) -> list[str]:
    if source.stem.endswith("sm90"):
        return HOPPER
    writes_operands = b'#include "pack/forms.cuh"' in source.read_bytes()
    return PORTABLE + ADA if writes_operands else PORTABLE


def compile_library(target: Path, scratch: Path) -> None:
    """Each object is named for a hash of its inputs, and is compiled only if it is missing."""
    nvcc = find_nvcc()
    if not (os.environ.get("NVCC_CCBIN") or shutil.which("g++")):
        raise SystemExit(f"nvcc needs g++, which was not found. Install it, {WITHOUT_CUDA}.")
    folder = Path(os.environ.get("LIGHTNING_SP24_OBJECTS") or scratch)
    folder.mkdir(parents=True, exist_ok=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    shared_inputs = describe_shared_inputs(nvcc)

    def compile_one(source: Path) -> Path:
        name = f"{source.parent.name}_{source.stem}"
        targets = targets_of(source)
        digest = hashlib.sha256(shared_inputs + repr(targets).encode() + source.read_bytes())
        result = folder / f"{name}.{digest.hexdigest()[:16]}.o"
        if not result.exists():
            for outdated in folder.glob(f"{name}.*.o"):
                outdated.unlink()
            unfinished = folder / f"{name}.unfinished.o"  # so that a killed build is never reused
            flags = *FLAGS, f"-I{SOURCES}", *targets
            subprocess.run([nvcc, *flags, "-c", source, "-o", unfinished], check=True)
            unfinished.rename(result)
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
    compile_library(root / "lightning_sp24/libsp24.so", root / "build/objects")
