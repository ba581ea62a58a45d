"""How a shim is compiled and named. `build-wheel` shares this module, so it must not import PyTorch."""

import hashlib
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import virtuals

OLDEST_PYTORCH = (2, 11)
# `c++2a` is the name for C++20 that GCC 9 knows too. PyTorch's releases are built with NDEBUG.
_FLAGS = ["-std=c++2a", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
# PyTorch's symbols are not global, so a shim finds them only in the libraries that it names.
PYTORCH_LIBRARIES = ["c10", "torch_cpu"]


def file_name(source: Path, version: str, commit: str, machine: str, location: str = "") -> str:
    """The name of the library that this source gives for this PyTorch, and for no other.

    The builds of one release for the CPU and for each CUDA have the same layouts, so they share a name.
    """
    release = version.split("+")[0]
    build = " ".join([release, commit, location, machine, *_FLAGS])
    digest = hashlib.sha256(build.encode() + source.read_bytes()).hexdigest()[:16]
    return f"pinpool_shim_{source.stem}-{release}-{digest}.so"


def shim_flags(source: Path, headers: Path) -> list[str]:
    """The flags that only this shim needs. Raises `RuntimeError` if it does not fit these headers."""
    return virtuals.flags(headers, source) if source.stem == "allocator" else []


def run(
    compiler: Sequence[str], source: Path, out: Path, headers: Path, libraries: Path, flags: Sequence[str]
) -> None:
    """Compiles a shared library, or raises `RuntimeError` with the compiler's messages."""
    command = [*compiler, *_FLAGS, "-isystem", str(headers), str(source), *flags, "-o", str(out)]
    command += [f"-L{libraries}", "-Wl,--no-as-needed", *(f"-l{name}" for name in PYTORCH_LIBRARIES)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise RuntimeError(f"pinpool could not compile {source.name} for PyTorch:\n{result.stderr[-4000:]}")
    library = out.read_bytes()
    out.write_bytes(library + hashlib.sha256(library).digest())


def is_intact(library: bytes) -> bool:
    """Loading a damaged library can kill the process, so each ends with its digest, which loaders ignore."""
    return hashlib.sha256(library[:-32]).digest() == library[-32:]
