"""A file or folder appears whole, whatever happens to its writer and to others."""

import subprocess
import sys

import pytest

from lightning_sp24 import atomic

WRITER = """
import pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["replacing"](pathlib.Path(sys.argv[2])) as partial:
    partial.write_text("theirs")
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_another_writer_is_cleared_only_if_it_was_killed(is_killed, tmp_path):
    command = [sys.executable, "-c", WRITER, atomic.__file__, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        if is_killed:
            writer.kill()
            writer.wait()
        assert any(tmp_path.iterdir())
        with atomic.replacing(tmp_path / "ours") as partial:
            partial.write_text("ours")
        writer.communicate(b"\n")
    names = ["ours"] if is_killed else ["ours", "theirs"]
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {n: n for n in names}


def test_a_folder_takes_the_place_of_an_empty_one(tmp_path):
    (out := tmp_path / "out").mkdir()
    with atomic.replacing(out) as folder:
        folder.mkdir()
        with atomic.replacing(folder / "file") as partial:
            partial.touch()
        assert not any(out.iterdir())
    assert sorted(tmp_path.rglob("*")) == [out, out / "file"]
