"""Install the package as a user would, and train with it away from the checkout.

With no argument it builds an sdist, and a wheel from that. Otherwise it installs the argument,
which may be a git URL. It builds the kernels, so it is run by `make check-wheel`, not by pytest.
"""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


def build_wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    assert "-py3-none-" in wheel.name, f"{wheel.name} is tied to one Python"
    return wheel


def python_files(folder):
    return {
        Path(parent, name).relative_to(folder)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if name.endswith((".py", ".typed"))
    }


def check(folder, requirement):
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    packages = Path(sysconfig.get_path("platlib", "venv", {"platbase": folder / "venv"}))
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-deps", requirement, cwd=folder)

    installed = [path.name for path in packages.iterdir() if path.suffix != ".dist-info"]
    assert installed == ["lightning_sp24"], f"the top level holds {installed}"
    differing = python_files(ROOT / "lightning_sp24") ^ python_files(packages / "lightning_sp24")
    assert not differing, f"the checkout and the installed package differ in {differing}"

    # This borrows the dependencies but not their .pth files, so no editable install fills a gap.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    if sys.platform == "linux" and os.environ.get("LIGHTNING_SP24_NO_CUDA") != "1":
        run(python, "-c", "from lightning_sp24.backends.library import load; load()", cwd=folder)
    run(python, "-m", "lightning_sp24", "info", cwd=folder)

    shutil.copytree(ROOT / "examples", folder / "examples")
    run(python, "examples/demo.py", "--offline", "--steps=3", "--output=demo", cwd=folder)
    task = "--model=demo/model", "--data=demo/python-docs.txt", "--sequence-length=32"
    run(python, "examples/finetune_lightning.py", *task, "--steps=3", cwd=folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        check(Path(name), sys.argv[1] if sys.argv[1:] else build_wheel(Path(name)))
    print("The installed package works.")
