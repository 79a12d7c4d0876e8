"""The Python API. JAX is imported only when a model first needs devices."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from spmdpart.base import Error, Source
from spmdpart.compiler.best import best
from spmdpart.compiler.compile import Compiled
from spmdpart.compiler.program import Options, Program, target_of
from spmdpart.compiler.saved import SavedPlan
from spmdpart.inspect.report import report, too_large
from spmdpart.inspect.schema import Report
from spmdpart.ir import Graph, Mesh, Port, Value
from spmdpart.machine import Target

if TYPE_CHECKING:
    import jax

    from spmdpart.runtime.executable import Executable


def compile(text: str, **options: Unpack[Options]) -> Model:
    """Compile a program from its text."""
    if not isinstance(text, str):
        raise Error(f"compile takes a program's text, not {type(text).__name__}", help="use load for a file")
    return build(Source("<program>", text), None, options)


def build(source: Source, directory: Path | None, options: Options) -> Model:
    return Model(*parsed(source, directory, options))


def parsed(
    source: Source, directory: Path | None, options: Options
) -> tuple[Program, Target, jax.sharding.Mesh | None, SavedPlan | None]:
    """The arguments of a `Model`."""
    target, path = target_of(options), options.get("plan")
    if path is None:
        return Program.parse(source, directory, options), target, own_devices(options), None
    saved = SavedPlan.read(path)
    saved.require_fit(program := Program.parse(source, directory, saved.completing(options)))
    return program, target, None, saved


def own_devices(options: Options) -> jax.sharding.Mesh | None:
    mesh = options.get("mesh")
    return None if isinstance(mesh, Mapping | Mesh) else mesh


class Model:
    """A compiled program. Call it with its inputs, params and state by name, to get its outputs and new state."""

    def __init__(
        self, program: Program, target: Target, devices: jax.sharding.Mesh | None = None, saved: SavedPlan | None = None
    ) -> None:
        self.program, self._target, self._devices, self._saved = program, target, devices, saved
        if devices is None and "jax" in sys.modules:
            from spmdpart.runtime.devices import request_fake_devices

            request_fake_devices(program.graph.mesh.devices)  # before the caller's first array fixes their number
        if target.memory and self.compiled.overflow:
            raise too_large(self.compiled)

    @cached_property
    def target(self) -> Target:
        """If no hardware was named, that of the caller's devices, or of JAX's if it has started by now."""
        if self._saved or self._target.hardware or "jax" not in sys.modules:
            return self._target
        from spmdpart.runtime.topology import devices_for, found_hardware

        return self._target._replace(hardware=found_hardware(devices_for(self.program.graph.mesh, self._devices)))

    @cached_property
    def compiled(self) -> Compiled:
        """The plan is made when it is first needed."""
        return (self._saved.compiled if self._saved else best)(self.program, self.target)

    def with_program(self, program: Program) -> Model:
        """Another program on the same weights, compiled in the same way for the same devices."""
        return Model(program, self._target, self.mesh, self._saved)

    def with_graph(self, graph: Graph) -> Model:
        return self.with_program(self.program.derived(graph))

    @cached_property
    def inputs(self) -> dict[str, Port]:
        """The inputs, params and state, each with its `kind`, `type` and `layout`."""
        return {port.name: port for port in self.compiled.final.inputs}

    @cached_property
    def outputs(self) -> dict[str, Port]:
        return {port.name: port for port in self.compiled.final.outputs}

    def report(self) -> Report:
        """Layouts, collectives and predictions as JSON data. It needs no devices."""
        return report(self.compiled)

    def emit(self) -> str:
        """The `jax.shard_map` program as Python source: the very text that runs."""
        return self.compiled.source

    @cached_property
    def executable(self) -> Executable:
        from spmdpart.runtime.executable import Executable

        mesh = self.mesh  # first, so that the plan is for the devices that it finds
        return Executable(self.compiled, mesh)

    def watching(self, names: Mapping[Value, str]) -> Executable:
        """The same plan on the same devices, with these values of its graph as further outputs."""
        from spmdpart.runtime.executable import Executable

        return Executable(self.compiled.with_plan(self.compiled.plan, names), self.mesh) if names else self.executable

    @cached_property
    def mesh(self) -> jax.sharding.Mesh:
        """The devices that run the model."""
        from spmdpart.runtime.devices import device_mesh

        return self._devices or device_mesh(self.program.graph.mesh)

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
