"""A model's training step, optimiser included, as one compiled function that updates its buffers in place."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from spmdpart.api.model import Model
from spmdpart.base import Error
from spmdpart.compiler.program import Program
from spmdpart.ir import Graph, Port
from spmdpart.passes.whole.accumulate import accumulate
from spmdpart.passes.whole.batch_statistics import batched_inputs
from spmdpart.passes.whole.derive import gradient_name, with_gradients
from spmdpart.passes.whole.tokens import TOKENS, with_tokens
from spmdpart.runtime.devices import require_peak
from spmdpart.train.examples import Arrays
from spmdpart.train.optimizers import Moments, Optimizer
from spmdpart.train.settings import Settings
from spmdpart.train.tensors import Tensors, abstract, shardings


class State(NamedTuple):
    """`weights` has the program's params and state."""

    weights: Tensors
    moments: Moments


class Result(NamedTuple):
    """What a step reports. `tokens` is how many its loss counted, and `stops` is whether any process asked to stop."""

    outputs: Tensors
    tokens: Any
    gradient_norm: Any
    learning_rate: Any
    stops: Any


class Trainer:
    """`model` is the program with its gradients. The held-out loss is that of `evaluated`, which has no dropout."""

    def __init__(self, forward: Model, settings: Settings) -> None:
        self.settings, self._evaluated = settings, _variant(forward.program, dropout=0.0) or forward.program
        graph = with_gradients(forward.program.graph, settings.loss)
        if not any(port.follows for port in graph.outputs):
            raise Error("the program has no float param to train", help="declare its weights with `param`")
        reported = {port.name: port for port in _reported(graph, settings.loss)}
        updates = [port for port in graph.outputs if _is_update(port) and not port.is_frozen]
        if not any(port.follows for port in updates):
            fix = "make it depend on a param, and not only through stop_gradient or integers"
            raise Error(f"the gradient of {settings.loss} reaches no param", reported[settings.loss].span, help=fix)
        graph = replace(graph, outputs=(*reported.values(), *updates))
        graph = with_tokens(graph, reported[settings.loss].value, settings.accumulate)
        if settings.accumulate > 1:
            if (parallel := forward.program.parallel) and parallel.mbs and parallel.pp == 1:
                raise Error("with mbs, B is the whole step's batch", help="raise B, and leave --accumulate out")
            larger = _with_batch(forward.program, settings.accumulate * forward.program.batch)
            whole_step = with_gradients(larger.graph, settings.loss) if larger else None
            graph = accumulate(graph, settings.accumulate, whole_step)
        self.model = forward.with_graph(graph)
        require_peak(self.model.mesh, self.model.compiled, has_optimizer=True)
        # Evaluation takes no more rows at a time than a step does.
        parallel = self.model.compiled.decisions.parallel
        count = parallel.microbatches(forward.program.batch) if parallel else 1
        parts = count // math.gcd(count, parallel.pp) if parallel else 1
        smaller = _with_batch(self._evaluated, forward.program.batch // parts) if parts > 1 else None
        self._evaluated, self._parts = (smaller, parts) if smaller else (self._evaluated, 1)
        self.optimizer = Optimizer(self.model, settings)
        ports = [port for port in self.model.inputs.values() if port.kind != "input"]
        self.abstract = State({port.name: abstract(self.model, port.name) for port in ports}, self.optimizer.abstract)
        whole = NamedSharding(self.model.mesh, PartitionSpec())
        self._evaluator = cache(self._compile_evaluator)
        results, options = (shardings(self.abstract), whole), self.model.executable.options
        self.compiled = jax.jit(self._step, donate_argnums=0, out_shardings=results, compiler_options=options)

    def start(self, weights: Tensors) -> State:
        """The state before the first step. It takes over the buffers of `weights`."""
        weights = self.model.place(weights)
        return State(weights, jax.jit(self.optimizer.start, out_shardings=shardings(self.abstract.moments))(weights))

    def arguments(self, microbatches: Sequence[Arrays], done: int, stop: bool = False) -> tuple[Any, ...]:
        """What `compiled` takes after the state, for the step that follows `done` others."""
        batch, mesh = _stacked(microbatches) if self.settings.accumulate > 1 else microbatches[0], self.model.mesh
        # The wish to stop rides along with the step, so that all processes agree on it without another round trip.
        everywhere = NamedSharding(mesh, PartitionSpec(mesh.axis_names or None))
        stops = jax.make_array_from_callback((mesh.size,), everywhere, lambda index: np.full(mesh.size, stop)[index])
        return _placed(self.model, batch), np.int32(done), stops

    def _step(self, state: State, batch: Tensors, done: jax.Array, stops: jax.Array) -> tuple[State, Result]:
        outputs = _run(self.model, state.weights | batch)

        def output_like(name: str, weight: str) -> Any:
            return jax.tree.map(lambda _: outputs.pop(name), state.weights[weight])

        params = {name: state.weights[name] for name in self.optimizer.ports}
        gradients = {name: output_like(gradient_name(name), name) for name in params}
        carried = {name: output_like(name, name) for name, port in self.model.outputs.items() if port.kind == "state"}
        tokens = outputs.pop(TOKENS)
        params, moments = self.optimizer.update(params, gradients, state.moments, done)
        norm = optax.tree.norm(optax.tree.cast(gradients, jnp.float32))
        result = Result(outputs, tokens, norm, self.optimizer.rate(done), stops.any())
        return State(state.weights | params | carried, moments), result

    def evaluate(self, weights: Tensors, batches: Iterable[Arrays]) -> dict[str, float]:
        """Each float scalar that the program outputs, as for one large batch. Its state stays as it is."""
        batched = {port.name for port in batched_inputs(self._evaluated.graph.inputs)}
        batches = [
            {name: np.split(x, self._parts)[part] if name in batched else x for name, x in batch.items()}
            for batch in batches
            for part in range(self._parts)
        ]
        model, run = self._evaluator(len(batches))
        outputs = jax.device_get(run(weights | _placed(model, _stacked(batches))))
        return {name: float(value) for name, value in outputs.items()}

    def _compile_evaluator(self, count: int) -> tuple[Model, Any]:
        graph = self._evaluated.graph
        inputs = tuple(
            port
            if port.kind == "input"
            else replace(port, kind="param", pin=self.model.inputs[port.name].placement.layout.dims)
            for port in graph.inputs
        )
        outputs = tuple(p for p in _reported(graph, self.settings.loss) if p.type.dtype.is_float and not p.type.rank)
        larger = _with_batch(self._evaluated, count * self._evaluated.batch)
        graph = accumulate(replace(graph, inputs=inputs, outputs=outputs), count, larger.graph if larger else None)
        model = self.model.with_program(self._evaluated.derived(graph))
        return model, jax.jit(lambda values: model(**values))


def _is_update(port: Port) -> bool:
    return port.kind == "state" or port.follows is not None


def _reported(graph: Graph, loss: str) -> list[Port]:
    """The loss, the other scalars and the experts' load. Large outputs, such as logits, are not worth keeping."""
    ports = {p.name: p for p in graph.outputs if not _is_update(p) and (not p.type.rank or p.name == "load")}
    if loss not in ports:
        ports[loss] = Port(loss, "output", graph.names[loss], graph.names[loss].type)
    return [replace(port, pin=((),) * port.type.rank) for port in ports.values()]


def _with_batch(program: Program, rows: int) -> Program | None:
    name = next(filter(None, (port.size_names[0] for port in batched_inputs(program.graph.inputs))), None)
    return _variant(program, **{name: rows}) if name else None


def _variant(program: Program, **consts: object) -> Program | None:
    try:
        return program.variant({"consts": consts})
    except Error:  # the name is no const, or the program takes only its own value
        return None


def _stacked(batches: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}


def _placed(model: Model, batch: Arrays) -> Tensors:
    return model.place({name: batch[name] for name, port in model.inputs.items() if port.kind == "input"})


def _run(model: Model, values: Tensors) -> Tensors:
    """The bare program, whose gradients keep their padding and so stay where they are."""
    return dict(model.executable.program({name: jax.tree.leaves(value)[0] for name, value in values.items()}))
