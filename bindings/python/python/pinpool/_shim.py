"""Compiling `shim.cpp` for the user's PyTorch, once, and loading it."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from . import _native, _virtuals

SOURCE = Path(__file__).with_name("shim.cpp")
OLDEST = (2, 11)
BUILD = """
import sys
from torch.utils.cpp_extension import load
source, folder, *flags = sys.argv[1:]
load("pinpool_shim", [source], extra_cflags=["-O2", *flags], build_directory=folder, is_python_module=False)
"""


def attach(allocates: bool) -> None:
    """Has PyTorch report its copies of our blocks. With `allocates`, its pinned tensors are ours too."""
    _library().pinpool_attach(ctypes.c_void_p(_native.torch_hooks()), ctypes.c_bool(allocates))


@functools.cache
def _library() -> ctypes.CDLL:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if version < OLDEST or torch.version.hip or sys.platform != "linux":
        raise RuntimeError(
            f"pinpool works with PyTorch {OLDEST[0]}.{OLDEST[1]} and later for CUDA on Linux, "
            f"and this is {torch.__version__} on {sys.platform}"
        )
    build = f"{torch.__version__} {torch.version.git_version} {torch.__file__} {os.uname().machine}"
    digest = hashlib.sha256(build.encode() + SOURCE.read_bytes()).hexdigest()[:16]
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "torch_extensions"
    path = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or usual) / f"pinpool_shim_{digest}.so"
    try:
        if not path.exists():
            _compile(path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(f"pinpool cannot use {path}: {error}; set TORCH_EXTENSIONS_DIR") from error


def headers() -> Path:
    """A wheel has PyTorch's headers in its package, and conda has them in the environment."""
    own = Path(torch.__file__).with_name("include")
    return own if (own / "c10").is_dir() else Path(sys.base_prefix, "include")


def _compile(path: Path) -> None:
    flags = _virtuals.flags(headers(), SOURCE)
    # A virtual environment's ninja is found even if that environment is not active.
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    compiler = os.environ.get("CXX", "c++").split()[0]
    for tool, advice in [(compiler, "install a C++ compiler, or set CXX"), ("ninja", "pip install ninja")]:
        if not shutil.which(tool, path=search):
            raise RuntimeError(
                f"pinpool must compile a small shim for PyTorch, but finds no {tool}; {advice}"
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    # Each process builds in a folder of its own, so that many ranks need no lock. The builder starts the
    # CUDA driver when it is imported, so it runs in another process.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        command = [sys.executable, "-c", BUILD, str(SOURCE), folder, *flags]
        environment = os.environ | {"PATH": search, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        built = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        if built.returncode != 0:
            raise RuntimeError(f"pinpool could not compile its shim for PyTorch:\n{built.stderr[-4000:]}")
        Path(folder, "pinpool_shim.so").replace(path)
