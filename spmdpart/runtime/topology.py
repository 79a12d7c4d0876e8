"""The hardware that JAX has found, for a run that was not told what it runs on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax._src import xla_bridge

from spmdpart.compiler.program import backend_of
from spmdpart.ir import Mesh
from spmdpart.machine import Hardware
from spmdpart.machine.profile import bundled_profiles, load_hardware
from spmdpart.runtime.devices import arranged, slice_of


def devices_for(mesh: Mesh, given: jax.sharding.Mesh | None) -> Sequence[Any]:
    """Those that would run the mesh, or none. Starting JAX here would fix its devices before the caller has."""
    if given is not None:
        return list(given.devices.flat) if isinstance(given, jax.sharding.Mesh) else []
    devices = jax.devices() if xla_bridge.backends_are_initialized() or jax.distributed.is_initialized() else []
    return list(arranged(mesh.shape, devices).flat) if len(devices) >= mesh.devices else []


def island_size(devices: Sequence[Any]) -> int:
    """How many of them the fastest links join: a TPU slice, the GPUs that share NVLink, or the CPUs of a process."""
    islands = (device.process_index if device.platform == "cpu" else slice_of(device) for device in devices)
    return min(Counter(islands).values())


def found_hardware(devices: Sequence[Any]) -> Hardware | None:
    """The bundled profile that is nearest to their kind, with their own islands. Fake devices have none.

    It depends on nothing that differs between hosts, which must all come to one plan. So it knows no memory limit.
    """
    if not devices or (devices[0].platform == "cpu" and island_size(devices) == len(devices)):
        return None
    first, profiles = devices[0], bundled_profiles()
    tpu = "tpu-v3" if first.device_kind in ("TPU v2", "TPU v3") else "tpu-v5p"
    nearest = load_hardware(profiles[{"cpu": "cpu", "tpu": tpu}.get(first.platform, "h100")])
    if len(levels := nearest.levels) > 1 and not levels[1].dimensions:
        levels = levels[0]._replace(devices=island_size(devices)), levels[1]
    return replace(nearest, name=first.device_kind, memory=None, levels=levels, kernels=backend_of(first))
