"""Measuring this machine, to get a hardware profile for it. This is the only part of the cost model that needs JAX."""

import json
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.multihost_utils import process_allgather, sync_global_devices
from jax.sharding import PartitionSpec

from spmdpart.ir import BF16, F32, Mesh
from spmdpart.runtime.devices import describe, device_mesh, local_memory, request_fake_devices
from spmdpart.runtime.hosts import from_first
from spmdpart.runtime.topology import island_size

AXES = "network", "local"
RUNS = 7
Step = Callable[[jax.Array], jax.Array]

PROFILE = """# Measured by `spmdpart calibrate`, with all the devices busy at once.
name = {name}
cpu = {cpu}
memory = {memory}
memory_bandwidth = {memory_bandwidth:.3e}
op_latency = {op_latency:.3e}
half_rate_size = {half_rate_size:.1f}

[flops]
f32 = {f32:.3e}
bf16 = {bf16:.3e}
"""
LEVEL = """
[[levels]]
name = "{name}"{devices}
bandwidth = {bandwidth:.3e}
latency = {latency:.3e}
"""


def calibrate(devices: int | None = None) -> str:
    """A profile as TOML. Every host of a job must call it. Fake devices share cores, so it suits only that many."""
    request_fake_devices(devices or 1)
    chosen = list(device_mesh(Mesh(("all",), (devices or jax.device_count(),))).devices.flat)
    mesh = jax.sharding.Mesh(np.array(chosen).reshape(-1, island_size(chosen)), AXES)
    is_cpu = chosen[0].platform == "cpu"
    side, entries = (384, 1 << 21) if is_cpu else (8192, 1 << 26)

    def matmul(x: jax.Array) -> jax.Array:
        return x @ x

    def level(axis: str, entries: int, devices: str = "") -> str:
        def exchange(x: jax.Array) -> jax.Array:
            scattered: jax.Array = lax.psum_scatter(lax.all_gather(x, axis, tiled=True), axis, tiled=True)
            return scattered

        tile = entries // mesh.shape[axis]
        received = 2 * max(mesh.shape[axis] - 1, 1) * tile * F32.itemsize
        bandwidth = received / _seconds(mesh, exchange, (tile,), "float32", 4)
        latency = _seconds(mesh, exchange, (1,), "float32", 20) / 2
        return LEVEL.format(name=axis, devices=devices, bandwidth=bandwidth, latency=latency)

    flops = {dtype: 2 * side**3 / _seconds(mesh, matmul, (side, side), dtype.numpy_name, 16) for dtype in (F32, BF16)}
    # A matmul's time for each FLOP grows with the sum of the inverses of its sizes. Two shapes tell by how much.
    rows, width = 8 * side, side // 12
    slowdown = (
        flops[F32] * _seconds(mesh, lambda x: x @ x[:width], (rows, width), "float32", 64) / (2 * rows * width**2)
    )
    half_rate_size = max((slowdown - 1) / max(2 / width - 3 * slowdown / side, 1 / side), 0)
    flops = {dtype: rate * (1 + 3 * half_rate_size / side) for dtype, rate in flops.items()}
    profile = PROFILE.format(
        half_rate_size=half_rate_size,
        name=json.dumps(describe(mesh)),
        cpu=json.dumps(is_cpu),
        memory=local_memory(mesh) // len(mesh.local_devices),
        memory_bandwidth=2 * entries * F32.itemsize / _seconds(mesh, lambda x: x * x + 1, (entries,), "float32", 4),
        op_latency=_seconds(mesh, matmul, (8, 8), "float32", 500),
        f32=flops[F32],
        bf16=flops[BF16],
    )
    if mesh.shape["network"] == 1:
        return profile + level("local", entries // 4)
    local = level("local", entries // 4, f"\ndevices = {mesh.shape['local']}") if mesh.shape["local"] > 1 else ""
    # Hosts must come to one plan, so all get the first one's figures.
    return from_first(profile + local + level("network", entries // 16))


def _seconds(mesh: jax.sharding.Mesh, step: Step, tile: tuple[int, ...], dtype: str, repeats: int) -> float:
    """The least time for one step on every device, from a loop that is long enough to hide the cost of a call."""

    def repeated(x: jax.Array) -> jax.Array:
        result: jax.Array = lax.fori_loop(0, repeats, lambda _, value: step(value), x)
        return result

    spec = PartitionSpec(AXES)
    program = jax.jit(jax.shard_map(repeated, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    x = jnp.zeros((mesh.size * tile[0], *tile[1:]), dtype, device=jax.NamedSharding(mesh, spec))
    times = []
    for _ in range(RUNS + 1):
        sync_global_devices("calibrate")  # hosts share links, and may share cores
        start = time.perf_counter()
        program(x).block_until_ready()
        times.append(time.perf_counter() - start)
    slowest = process_allgather(np.array(times, np.float32)).max(0)
    return float(slowest.min()) / repeats
