"""A program, and the caller's options for it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from spmdpart.base import Error, Source, suggestion
from spmdpart.compiler.parallel import ROLES, STAGE, Parallel
from spmdpart.grammar.elaborate import elaborate
from spmdpart.ir import Backend, Graph, Mesh
from spmdpart.ir.kernel_sizes import is_hopper
from spmdpart.ir.rows import check_rows
from spmdpart.ir.verify import verified
from spmdpart.machine import Hardware, Target
from spmdpart.machine.profile import load_hardware, memory_size
from spmdpart.passes.prune import prune
from spmdpart.passes.whole.batch_statistics import batched_inputs
from spmdpart.passes.whole.derive import with_gradients
from spmdpart.passes.whole.layer_pipeline import layer_loops, pipeline_layers
from spmdpart.passes.whole.weights import split_weights

if TYPE_CHECKING:
    import jax


class SearchOptions(TypedDict, total=False):
    mesh: Mapping[str, int] | Mesh | jax.sharding.Mesh | None  # sizes for the program's axes, or your own devices
    parallel: str | Mapping[str, int] | None  # in place of a mesh, such as "tp=2,pp=4,ep=8"
    consts: Mapping[str, object] | None
    layouts: Mapping[str, str] | None  # by dotted name or glob, such as {"layer.*.wi": "[_, expert, _, _]"}
    grad: str | None  # the name of a loss: adds an output "grad:NAME" for each param
    hardware: str | os.PathLike[str] | Hardware | None  # a profile's name or file: plan for predicted time on it
    memory: int | str | None  # the most for each device, such as "80GiB": gradients recompute what they must
    optimizer_state: int | None  # f32 numbers for each trained weight, in predictions of memory; Adam's 2 by default


class Options(SearchOptions, total=False):
    devices: int | None  # for `parallel`, whose data replicas take the rest
    plan: str | os.PathLike[str] | None  # a file that `plan --save` wrote


class Program:
    """A graph of whole tensors. It needs no text, but one that has text can be elaborated with other options.

    `parallel` is the layout that the graph was given, and `batch` the rows of a step.
    """

    def __init__(
        self, graph: Graph, elaborate: Callable[[Options], Program] | None = None, parallel: Parallel | None = None
    ) -> None:
        self.graph, self._elaborate, self.parallel = verified(check_rows(prune(graph))), elaborate, parallel
        self.batch = next((port.type.shape[0] for port in batched_inputs(graph.inputs)), 1)
        self.on_mesh, self.laid_out = cache(self._on_mesh), cache(self._laid_out)

    @classmethod
    def parse(cls, source: Source, directory: Path | None, options: Options) -> Program:
        def elaborated(changes: Options) -> Program:
            merged = options | changes
            for key in {"consts", "layouts"} & changes.keys():
                merged[key] = {**(options.get(key) or {}), **changes[key]}  # type: ignore[literal-required, dict-item]
            return cls.parse(source, directory, merged)

        if options.get("parallel") is None:
            if options.get("devices") is not None:
                raise Error("a number of devices goes with parallel", help="add --parallel, or give sizes with --mesh")
            return cls(_graph_of(source, directory, options), elaborated)
        parallel = Parallel.of(options["parallel"], options.get("devices"))
        program = cls(_parallel_graph(source, directory, options, parallel), elaborated, parallel)
        parallel.microbatches(program.batch)
        return program

    def variant(self, changes: Options) -> Program:
        """The same text with another mesh, or with further consts and layouts."""
        if self._elaborate is None:
            raise Error("this program has no text to elaborate again")
        return self._elaborate(changes)

    def derived(self, graph: Graph) -> Program:
        """Another graph on the same weights, such as this one with its gradients."""
        program = Program(graph, parallel=self.parallel)
        program.batch = self.batch
        return program

    def _on_mesh(self, mesh: Mesh | None, pins: tuple[tuple[str, str], ...]) -> Graph:
        if mesh in (None, self.graph.mesh) and not pins:
            return self.graph
        return self.variant({"mesh": mesh or self.graph.mesh, "layouts": dict(pins)}).graph

    def _laid_out(self, parallel: Parallel) -> Graph:
        if self.parallel and self.parallel._replace(mbs=None) == parallel:
            return self.graph
        return self.variant({"parallel": str(parallel), "devices": parallel.devices}).graph


def target_of(options: Options) -> Target:
    if unknown := [name for name in options if name not in Options.__annotations__]:
        raise Error(f"there is no option called {unknown[0]}", help=suggestion(unknown[0], Options.__annotations__))
    hardware, memory, state = options.get("hardware"), options.get("memory"), options.get("optimizer_state")
    if state is not None and not (type(state) is int and state >= 0):
        raise Error(f"the optimiser's state must be a count, not {state!r}", help="Adam keeps 2, and Adafactor 0")
    target = Target(
        hardware=None if hardware is None else load_hardware(hardware),
        memory=None if memory is None else memory_size(memory),
        at_hand=_backend_at_hand(options.get("mesh")),
    )
    return target if state is None else target._replace(optimizer_state=state)


def backend_of(device: Any) -> Backend:
    if device.platform in ("cpu", "tpu"):
        return "cpu" if device.platform == "cpu" else "tpu"
    return "hopper" if is_hopper(device.device_kind) else "xla"


def _backend_at_hand(mesh: object) -> Backend:
    """From the caller's devices, or else from JAX's plugins, since asking JAX for its devices would start it."""
    if device := getattr(getattr(mesh, "abstract_mesh", mesh), "abstract_device", None):
        return backend_of(device)
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return "cpu"
    return "tpu" if find_spec("libtpu") else "hopper" if find_spec("jax_plugins") else "cpu"


def _parallel_graph(source: Source, directory: Path | None, options: Options, parallel: Parallel) -> Graph:
    if options.get("mesh"):
        raise Error("parallel makes the mesh, so there can be no other", help="leave one of them out")
    consts = options.get("consts") or {}
    if not isinstance(consts, Mapping) or (taken := [name for name in ROLES if name in consts]):
        raise Error(
            f"parallel sets the const {taken[0]} itself" if isinstance(consts, Mapping) else "consts must be a dict"
        )
    try:
        graph = _graph_of(source, directory, options | {"mesh": parallel.mesh, "consts": {**consts, **parallel.consts}})
    except Error as error:
        if not any(error.message == f"the program has no const {role}" for role in ROLES):
            raise
        help = f"declare the consts {', '.join(ROLES)}, and use them in its layouts; or use --mesh"
        raise Error("this program does not say where each kind of parallelism goes", help=help) from None
    if parallel.pp > 1:
        if not layer_loops(graph):
            raise Error("a pipeline needs a repeat over layers")
        graph = pipeline_layers(graph, STAGE, parallel.vp)
    has_optimizer = options.get("grad") or options.get("optimizer_state") is not None
    return split_weights(graph, parallel.sharding, parallel.replicas if has_optimizer else ())


def _graph_of(source: Source, directory: Path | None, options: Options) -> Graph:
    mesh = options.get("mesh")
    if not (mesh is None or isinstance(mesh, Mapping | Mesh)):
        import jax  # a caller who has a mesh of devices has imported it already

        if not isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh):
            raise Error(f"mesh must be a dict of sizes or a jax.sharding.Mesh, not {mesh!r}", help='write {"data": 8}')
        mesh = Mesh.of(dict(mesh.shape))
    consts = options.get("consts")
    graph = elaborate(source, directory=directory, mesh=mesh, consts=consts, layouts=options.get("layouts"))
    if loss := options.get("grad"):
        if not isinstance(loss, str):
            raise Error(f"grad takes the name of a loss, not {loss!r}", help='write grad="loss"')
        graph = with_gradients(graph, loss)
    return graph
