"""The Python API. JAX is imported only when a model first needs devices."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from spmdpart.cost.hardware import Hardware
from spmdpart.cost.profile import load_hardware, memory_size
from spmdpart.cost.target import Target
from spmdpart.grammar.elaborate import elaborate
from spmdpart.ir.graph import Graph, Port
from spmdpart.ir.layout import Mesh
from spmdpart.ir.source import Error, Source, suggestion
from spmdpart.passes.derive import with_gradients
from spmdpart.passes.stages import Stages
from spmdpart.report import report, too_large

if TYPE_CHECKING:
    import jax

    from spmdpart.runtime.executable import Executable


class Options(TypedDict, total=False):
    mesh: Mapping[str, int] | jax.sharding.Mesh | None  # sizes for the program's axes, or your own mesh of devices
    consts: Mapping[str, object] | None
    layouts: Mapping[str, str] | None  # by dotted name or glob, such as {"layer.*.wi": "[_, expert, _, _]"}
    grad: str | None  # the name of a loss: adds an output "grad:NAME" for each param
    hardware: str | os.PathLike[str] | Hardware | None  # a profile's name or file: plan for predicted time on it
    memory: int | str | None  # the most for each device, such as "80GiB": gradients recompute what they must
    optimizer_state: int | None  # f32 numbers for each trained weight, in predictions of memory; Adam's 2 by default


def compile(text: str, **options: Unpack[Options]) -> Model:
    """Compile a program from its text."""
    if not isinstance(text, str):
        raise Error(f"compile takes a program's text, not {type(text).__name__}", help="use load for a file")
    return build(Source("<program>", text), None, options)


def build(source: Source, directory: Path | None, options: Options) -> Model:
    mesh, target = options.get("mesh"), target_of(options)
    stages = Stages.fitted(graph_of(source, directory, options), target)
    if target.memory and stages.overflow:
        raise too_large(stages)
    model = Model(stages, None if isinstance(mesh, Mapping) else mesh)
    given = options.get("consts") or {}
    model.with_consts = lambda consts: graph_of(source, directory, options | {"consts": {**given, **consts}})
    return model


def target_of(options: Options) -> Target:
    if unknown := [name for name in options if name not in Options.__annotations__]:
        raise Error(f"there is no option called {unknown[0]}", help=suggestion(unknown[0], Options.__annotations__))
    hardware, memory, state = options.get("hardware"), options.get("memory"), options.get("optimizer_state")
    if state is not None and not (type(state) is int and state >= 0):
        raise Error(f"the optimiser's state must be a count, not {state!r}", help="Adam keeps 2, and Adafactor 0")
    target = Target(
        None if hardware is None else load_hardware(hardware), None if memory is None else memory_size(memory)
    )
    return target if state is None else target._replace(optimizer_state=state)


def graph_of(source: Source, directory: Path | None, options: Options) -> Graph:
    mesh = options.get("mesh")
    devices = None if mesh is None or isinstance(mesh, Mapping) else mesh
    if devices is not None and not hasattr(devices, "axis_names"):
        raise Error(f"mesh must be a dict of sizes or a jax.sharding.Mesh, not {mesh!r}", help='write {"data": 8}')
    sizes = mesh if mesh is None or isinstance(mesh, Mapping) else Mesh.of(dict(mesh.shape))
    graph = elaborate(
        source, directory=directory, mesh=sizes, consts=options.get("consts"), layouts=options.get("layouts")
    )
    if loss := options.get("grad"):
        if not isinstance(loss, str):
            raise Error(f"grad takes the name of a loss, not {loss!r}", help='write grad="loss"')
        graph = with_gradients(graph, loss)
    return graph


class Model:
    """A compiled program. Call it with its inputs, params and state by name, to get its outputs and new state."""

    def __init__(self, stages: Stages, devices: jax.sharding.Mesh | None = None) -> None:
        self.stages, self._devices = stages, devices
        self.with_consts: Callable[[Mapping[str, object]], Graph] | None = None  # if it was compiled from text
        if devices is None and "jax" in sys.modules:
            from spmdpart.runtime.devices import request_fake_devices

            request_fake_devices(stages.elaborated.mesh.devices)  # before the caller's first array fixes their number

    @cached_property
    def inputs(self) -> dict[str, Port]:
        """The inputs, params and state, each with its `kind`, `type` and `layout`."""
        return {port.name: port for port in self.stages.final.inputs}

    @cached_property
    def outputs(self) -> dict[str, Port]:
        return {port.name: port for port in self.stages.final.outputs}

    def report(self) -> dict[str, Any]:
        """Layouts, collectives and predictions as JSON data. It needs no devices."""
        return report(self.stages)

    def emit(self) -> str:
        """The `jax.shard_map` program as Python source: the very text that runs."""
        return self.stages.source

    @cached_property
    def executable(self) -> Executable:
        from spmdpart.runtime.devices import device_mesh
        from spmdpart.runtime.executable import Executable

        return Executable(self.stages, self._devices or device_mesh(self.stages.elaborated.mesh))

    @property
    def mesh(self) -> jax.sharding.Mesh:
        """The devices that run the model."""
        return self.executable.mesh

    def lower(self) -> jax.stages.Lowered:
        """The program from one `{name: padded array}` to another, made from shapes alone."""
        return self.executable.lower()

    def init(self, seed: int = 0) -> dict[str, Any]:
        """Fresh params and state on the devices. They depend only on the seed and their names."""
        return self.executable.init(seed)

    def place(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Put any of the model's arguments on the devices, in their layouts."""
        return self.executable.place(values)

    def __call__(self, /, **values: Any) -> dict[str, Any]:
        return self.executable.call(values)
