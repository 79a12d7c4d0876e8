"""Finding devices for a mesh: real ones if there are enough, and otherwise fake ones on the CPU."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.experimental.compilation_cache import compilation_cache
from numpy.typing import NDArray

from spmdpart.base import Error, format_bytes
from spmdpart.compiler.compile import Compiled
from spmdpart.ir import Mesh, Port, Shape

# JAX fixes its devices on first use, so there are always enough for the next model of an ordinary size.
LEAST_FAKE_DEVICES = 8
# Each fake device is a thread, and XLA gives up on a collective whose threads are too slow to meet.
MOST_FAKE_DEVICES = 256
# By how much a prediction of memory may be too high. A step that might fit is never refused.
PREDICTION_ERROR = 0.2
# The first JAX whose CPU programs keep their collectives in order when they are loaded from the compilation cache.
ORDERLY_CACHE = (0, 12, 2)


def request_fake_devices(count: int, least: int = LEAST_FAKE_DEVICES) -> None:
    """Ask for CPU devices, unless JAX has already started or the caller has chosen their number.

    XLA cuts each op among at least as many threads, so with fewer cores than that, spare devices cost time.
    """
    enough = jax.config.jax_num_cpu_devices >= count  # type: ignore[attr-defined]
    if count <= MOST_FAKE_DEVICES and not (_is_count_forced() or enough or jax.distributed.is_initialized()):
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", max(count, least))


def share_fake_devices(count: int, processes: int | None) -> None:
    """Give this process its part of `count` CPU devices, if the number of processes is known before they meet."""
    if processes and count <= MOST_FAKE_DEVICES and not _is_count_forced():
        jax.config.update("jax_num_cpu_devices", -(-count // processes))


def _is_count_forced() -> bool:
    return "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")


def device_mesh(mesh: Mesh) -> jax.sharding.Mesh:
    request_fake_devices(mesh.devices)
    devices = jax.devices()
    if len(devices) != mesh.devices and jax.process_count() > 1:
        raise _uncovered(mesh, devices)
    if len(devices) < mesh.devices:
        with suppress(RuntimeError):  # JAX_PLATFORMS may rule the CPU out
            devices = max(devices, jax.devices("cpu"), key=len)
    if len(devices) < mesh.devices:
        if mesh.devices > MOST_FAKE_DEVICES:
            fix = f"at most {MOST_FAKE_DEVICES} can be faked: use a smaller mesh, or `show`, which needs none"
        else:
            fix = f'use a smaller mesh, or first call jax.config.update("jax_num_cpu_devices", {mesh.devices})'
        raise Error(f"the mesh {mesh} needs {mesh.devices} devices, but JAX has {len(devices)}", help=fix)
    auto = (jax.sharding.AxisType.Auto,) * len(mesh.axes)
    return jax.sharding.Mesh(arranged(mesh.shape, devices), mesh.axes, auto)


def _uncovered(mesh: Mesh, devices: Sequence[Any]) -> Error:
    count, processes = len(devices), jax.process_count()
    message = f"the mesh ({mesh}) must cover the {count} devices of the {processes} processes exactly"
    if devices[0].platform == "gpu" and count == processes < mesh.devices:
        note = "under Slurm or MPI, JAX gives each process one GPU, however many its node has"
        help = "start a process for each GPU, as with srun --ntasks-per-node=8; or set JAX_LOCAL_DEVICE_IDS=0,1,..."
        return Error(message, notes=[note], help=help)
    return Error(message, help=f"choose a --mesh of {count} devices")


def slice_of(device: Any) -> int:
    """A slice is a TPU's torus, or the GPUs that NVLink joins. JAX numbers them only where there can be several."""
    return getattr(device, "slice_index", 0)


def arranged(shape: Shape, devices: Sequence[Any]) -> NDArray[Any]:
    """The first of `devices` in that shape, with its last axes on the fastest links, as the cost model has them.

    Behind a switch only the order of the slices matters.
    """
    devices = sorted(devices, key=lambda device: (slice_of(device), device.process_index, device.id))
    is_torus = devices[0].platform == "tpu" and 1 < math.prod(shape) == len(devices)
    if not is_torus:
        return np.array(devices[: math.prod(shape)]).reshape(shape)
    slices = [list(members) for _, members in groupby(devices, slice_of)]
    within, left = list[int](), len(slices[0])
    for size in reversed(shape):
        within.insert(0, math.gcd(size, left))
        left //= within[0]
    if len(slices) == 1:
        return mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    across = [size // part for size, part in zip(shape, within)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def keep_collectives_in_order(mesh: jax.sharding.Mesh) -> None:
    """Turn JAX's compilation cache off for the process, if this mesh's programs could deadlock with it.

    XLA runs a CPU program's collectives one after another. When it loads a program from the cache, it forgets that
    order between a loop and the code around it, so devices can wait for each other in different collectives.
    """
    is_on = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    if is_on and mesh.size > 1 and mesh.devices.flat[0].platform == "cpu" and jax.__version_info__ < ORDERLY_CACHE:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads the setting only once


def describe(mesh: jax.sharding.Mesh) -> str:
    """Such as "8 fake CPU devices" or "4 NVIDIA H100 devices on 2 hosts"."""
    first, hosts = mesh.devices.flat[0], len({device.process_index for device in mesh.devices.flat})
    kind = first.device_kind if first.platform != "cpu" else "fake CPU" if mesh.size > hosts else "CPU"
    return f"{mesh.size} {kind} device{'s' * (mesh.size > 1)}" + (f" on {hosts} hosts" if hosts > 1 else "")


def local_memory(mesh: jax.sharding.Mesh) -> float:
    """The bytes that this process's devices have together."""
    if mesh.devices.flat[0].platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return sum((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in mesh.local_devices)


def require_memory(mesh: jax.sharding.Mesh, ports: Iterable[Port]) -> None:
    """Refuse at once what could only end in an out-of-memory kill."""
    _require(mesh, sum(port.value.type.bytes for port in ports), "the program's tensors take")


def require_peak(mesh: jax.sharding.Mesh, compiled: Compiled, has_optimizer: bool = False) -> None:
    """Likewise for a whole step, with its activations."""
    require_memory(mesh, compiled.final.inputs)
    peak = compiled.memory.peak
    needed = peak.total - (0 if has_optimizer else peak.bytes["optimizer"])
    _require(mesh, round(needed / (1 + PREDICTION_ERROR)), "a step is predicted to take at least")


def _require(mesh: jax.sharding.Mesh, per_device: int, claim: str) -> None:
    needed, available = per_device * len(mesh.local_devices), local_memory(mesh)
    if needed > available:
        raise Error(
            f"{claim} {format_bytes(needed)} on this machine, which has {format_bytes(available)}",
            help="make it smaller with --set; `show --peak` says what is large, and needs no memory",
        )
