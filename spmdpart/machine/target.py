"""What a program is compiled for."""

from typing import NamedTuple

from spmdpart.machine.hardware import Hardware


class Target(NamedTuple):
    hardware: Hardware | None = None
    memory: int | None = None  # the most bytes on a device, if not the hardware's
    optimizer_state: int = 2  # the f32 numbers kept for each trained weight, as by Adam
    fused_kernels: bool = False  # whether to offer work to the Pallas kernels

    @property
    def limit(self) -> int | None:
        return self.memory or (self.hardware.memory if self.hardware else None)
