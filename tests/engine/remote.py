"""What the tests on Slurm and on several hosts share: workers that other programs start."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support import jit_save, mlp, script
from test_faults import PATIENCE, Gate, column_model, until

import ftorch_dask as fd


def needs_root_and(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if sys.platform != "linux" or os.geteuid():
        missing.insert(0, "root on Linux")
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def command(*arguments):
    done = subprocess.run([*map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, f"{arguments}: {done.stderr}"
    return done.stdout


@contextmanager
def daemon(folder, *arguments):
    """Runs a program in a folder, and then kills it with its descendants."""
    with subprocess.Popen([*map(str, arguments)], cwd=folder) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                for each in [parent, *parent.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def python_path():
    """Lets a worker import the gate, and the same ftorch_dask as this process."""
    here = Path(__file__).parent
    return os.pathsep.join(map(str, [here, here.parent, Path(fd.__file__).parents[1]]))


def from_a_deleted_file(folder):
    jit_save(script(mlp(6, 16, 7)), folder / "net.pt")
    param = column_model(folder / "net.pt")
    (folder / "net.pt").unlink()
    return param


class Midway(Gate):
    """Holds each one-thread worker once it has run the model, however late it started."""

    def __call__(self, block):
        if fd.cache_info().loads:
            (self.folder / f"held-{os.getpid()}").touch()
            until(lambda: self._freed(os.getpid()).exists() or (self.folder / "open").exists())
            (self.folder / f"passed-{os.getpid()}").touch()
        return block

    def release(self, pid):
        """Let one process go on, and wait until it has."""
        self._freed(pid).touch()
        until((self.folder / f"passed-{pid}").exists)

    def _freed(self, pid):
        return self.folder / f"open-{pid}"
