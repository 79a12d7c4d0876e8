"""The device that a kernel is being traced for."""

from typing import Any

import jax

from spmdpart.ir.kernel_sizes import is_hopper


def target_device() -> Any:
    """The mesh's device, which need not be the default one: a host with a GPU can run a mesh of CPUs."""
    return jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]


def on_cpu() -> bool:
    return bool(target_device().platform == "cpu")


def on_cpu_hosts() -> bool:
    return on_cpu() and jax.process_count() > 1


def on_gpu() -> bool:
    return not (on_cpu() or on_tpu())


def on_tpu() -> bool:
    return bool(target_device().platform == "tpu")


def on_hopper() -> bool:
    """Whether the device has the tensor core instructions that the Pallas kernels use."""
    return is_hopper(target_device().device_kind)


def multiprocessors() -> int:
    device = target_device()
    count: Any = device.num_cores if isinstance(device, jax.sharding.AbstractDevice) else device.core_count
    return int(count)
