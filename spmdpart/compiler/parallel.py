"""Layouts in Megatron's words, and the mesh and consts that give them to a program."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from spmdpart.base import Error, suggestion
from spmdpart.grammar.limits import MAX_DEVICES
from spmdpart.ir import Axes, Mesh

KEYS = "tp", "cp", "pp", "vp", "ep", "fsdp", "mbs"
STAGE = "stage"
# The consts through which a program says which axes split each kind of dimension.
ROLES = "batch_on", "sequence_on", "residual_on", "heads_on", "experts_on", "hidden_on"
EXAMPLE = "write it like tp=2,pp=4,ep=8"


class Parallel(NamedTuple):
    """`dp` counts all data replicas, `fsdp` of which share a copy of the weights. `mbs` is None until it is chosen."""

    tp: int = 1
    cp: int = 1
    pp: int = 1
    vp: int = 1
    ep: int = 1
    fsdp: int = 1
    mbs: int | None = None
    dp: int = 1

    @classmethod
    def of(cls, given: object, devices: int | None) -> Parallel:
        """Without a number of devices, on the fewest that it needs."""
        sizes = cls(**parsed(given))
        model = sizes.tp * sizes.cp
        devices = sizes.pp * math.lcm(model * sizes.fsdp, sizes.ep) if devices is None else devices
        require_devices(devices)
        if devices % (needed := model * sizes.pp * sizes.fsdp):
            raise Error(f"tp, cp, pp and fsdp make {needed:,}, which does not divide {devices:,} devices")
        if sizes.vp > sizes.pp == 1:
            raise Error("virtual stages need a pipeline", help="give pp too")
        parallel = sizes._replace(dp=devices // (model * sizes.pp))
        if not parallel.nests:
            help = "ep takes the devices of tp first, then of cp, fsdp and data, and must divide the last that it meets"
            raise Error(
                f"experts cannot be split over {sizes.ep} of a stage's {devices // sizes.pp:,} devices", help=help
            )
        return parallel

    def __str__(self) -> str:
        shown = {key: size for key, size in zip(KEYS, self) if size and (size > 1 or key == "mbs")}
        return ",".join(f"{key}={size}" for key, size in shown.items()) or "tp=1"

    @property
    def devices(self) -> int:
        return self.tp * self.cp * self.pp * self.dp

    @property
    def _roles(self) -> dict[str, int]:
        return {"model": self.tp, "context": self.cp, "fsdp": self.fsdp, "data": self.dp // self.fsdp}

    @property
    def nests(self) -> bool:
        left = self.ep
        for size in self._roles.values():
            if size % left == 0 or left % size:
                return size % left == 0
            left //= size
        return False

    @property
    def parts(self) -> list[tuple[str, int, str]]:
        """A stage's axes, the fastest last, each with its size and role. The experts' are `expert` and all after it."""
        parts, left = [], self.ep
        for role, size in self._roles.items():
            if left and size % left == 0:
                parts += [("expert", left, role), (role, size // left, role)]
                left = 0
            else:
                parts.append((role, size, role))
                left //= size
        return [part for part in reversed(parts) if part[1] > 1 or part[0] not in ("context", "fsdp")]

    @property
    def mesh(self) -> Mesh:
        return Mesh.of({STAGE: self.pp} | {axis: size for axis, size, _ in self.parts})

    def axes(self, *roles: str) -> Axes:
        return tuple(axis for axis, size, role in self.parts if role in roles and size > 1)

    @property
    def expert_axes(self) -> Axes:
        names = [axis for axis, _, _ in self.parts]
        return tuple(axis for axis, size, _ in self.parts[names.index("expert") :] if size > 1)

    @property
    def sharding(self) -> Axes:
        """The axes that split the weights with which a step works, beyond those that the program names."""
        return (STAGE,) * (self.pp > 1) + (self.axes("fsdp", "context") if self.fsdp > 1 else ())

    @property
    def replicas(self) -> Axes:
        """Those that split only the optimiser's state, and the weights that it updates."""
        return tuple(axis for axis in self.axes("data", "context") if axis not in self.sharding)

    @property
    def consts(self) -> dict[str, object]:
        hidden = tuple(axis for axis in self.axes("model") if axis not in self.expert_axes)
        sequence, heads = self.axes("context"), self.axes("model")
        entries = self.axes("data", "fsdp"), sequence, sequence + heads, heads, self.expert_axes, hidden
        return {role: f"({', '.join(axes)},)" if axes else "_" for role, axes in zip(ROLES, entries)}

    def microbatches(self, batch: int) -> int:
        """Until `mbs` is chosen, a pipeline has one sequence in each, and any other step has one microbatch."""
        if self.mbs is None and (self.pp == 1 or batch % self.dp):
            return 1
        count, rest = divmod(batch, self.dp * (self.mbs or 1))
        if rest or not count:
            message = f"a batch of {batch:,} does not divide into microbatches of {self.mbs} on {self.dp:,} replicas"
            raise Error(message, help="change mbs, or set B; the batch is the first input's leading size")
        return count


def require_devices(devices: object) -> None:
    if not (isinstance(devices, int) and 1 <= devices <= MAX_DEVICES):
        raise Error(f"there cannot be {devices!r} devices", help=f"give a number from 1 to {MAX_DEVICES:,}")


def parsed(given: object) -> dict[str, int]:
    """From a text such as "tp=2,pp=4", or from a dict."""
    if isinstance(given, str):
        pairs = [pair.partition("=") for pair in given.split(",") if pair.strip()]
        given = {key.strip(): int(n) if n.strip().isdecimal() and len(n) < 20 else n for key, _, n in pairs}
        if len(given) < len(pairs):
            raise Error("parallel gives one of its sizes twice", help=EXAMPLE)
    if not isinstance(given, Mapping):
        raise Error(f"parallel must be a text or a dict, not {given!r}", help=EXAMPLE)
    for key, size in given.items():
        if key == "dp":
            raise Error("the data replicas take the devices that are left", help="give --devices in place of dp")
        if key not in KEYS:
            raise Error(f"there is no parallelism called {key}", help=suggestion(str(key), KEYS, "there are"))
        if not (type(size) is int and 1 <= size <= MAX_DEVICES):
            raise Error(f"{key} must be a positive whole number, not {size!r}", help=EXAMPLE)
    return dict(given)
