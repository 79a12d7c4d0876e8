"""Settings for the whole process, which commands make. As a library, spmdpart leaves them to the caller."""

import ctypes
import os
import platform
from pathlib import Path

import jax

# Parameters of glibc's mallopt.
TRIM_THRESHOLD, TOP_PAD, MMAP_MAX = -1, -2, -4
# By itself JAX takes three quarters of a GPU's memory. CUDA's context and NCCL's buffers need some of the rest.
GPU_MEMORY_SHARE = 0.95


def tune_process() -> None:
    """It must precede JAX's first use of a device."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    _cache_compilations()
    use_wide_vectors()
    keep_freed_memory()


def _cache_compilations() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX_COMPILATION_CACHE_DIR names another."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "spmdpart" / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def use_wide_vectors() -> None:
    """By itself XLA's CPU code uses half of a 512-bit register. A flag that the user has set comes later, and wins."""
    os.environ["XLA_FLAGS"] = f"--xla_cpu_prefer_vector_width=512 {os.environ.get('XLA_FLAGS', '')}"


def keep_freed_memory() -> None:
    """On a CPU, XLA allocates a step's temporaries anew each time. If glibc gives them back, each page faults again."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((TRIM_THRESHOLD, 2**31 - 1), (TOP_PAD, 2**26), (MMAP_MAX, 0)):
            ctypes.CDLL(None).mallopt(parameter, value)
