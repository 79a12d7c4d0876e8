"""A program's generated text, loaded and bound to devices."""

import hashlib
import linecache
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from operator import methodcaller
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AxisType, NamedSharding

from spmdpart.base import Error, suggestion
from spmdpart.compiler.best import best
from spmdpart.compiler.compile import Compiled
from spmdpart.ir.ops.exchange import SendRows
from spmdpart.machine import Target
from spmdpart.passes.whole.derive import cotangent_name, gradient_name, initialization, pullback
from spmdpart.runtime import arrays
from spmdpart.runtime.devices import keep_collectives_in_order, require_memory, require_peak

Arrays = dict[str, Any]


def load_source(text: str) -> dict[str, Any]:
    """Run generated text as a module, whose lines tracebacks and profilers can show."""
    name = f"<spmdpart {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    namespace: dict[str, Any] = {"__name__": "spmdpart_program"}
    exec(compile(text, name, "exec"), namespace)
    return namespace


def scheduler_options(compiled: Compiled) -> dict[str, bool]:
    """XLA's analytical model of GPUs takes a ragged AllToAll to be instant, so it would put no work beside one."""
    timed = compiled.times if compiled.built_for.hardware and compiled.built_for.backend != "tpu" else {}
    if any(isinstance(node.op, SendRows) and node.op.hop.is_ragged and time.hidden for node, time in timed.items()):
        return {
            "xla_gpu_enable_analytical_sol_latency_estimator": False,
            "xla_gpu_enable_latency_hiding_scheduler": True,
        }
    return {}


class Executable:
    """`program` is the `shard_map`, from one dict of padded arrays to another, and `inputs` describes the first."""

    def __init__(self, compiled: Compiled, mesh: jax.sharding.Mesh) -> None:
        keep_collectives_in_order(mesh)
        self.compiled, self.mesh, module = compiled, mesh, load_source(compiled.source)
        self.ports = {port.name: port for port in compiled.final.inputs}
        self.state = [name for name, port in self.ports.items() if port.kind == "state"]
        self.program: Callable[[Arrays], Arrays] = module["program"](mesh)
        self.inputs, self.outputs = (
            {
                name: jax.ShapeDtypeStruct(*types, sharding=NamedSharding(mesh, spec))
                for name, (*types, spec) in ports.items()
            }
            for ports in (module["INPUTS"], module["OUTPUTS"])
        )
        self.options, self._jitted = scheduler_options(compiled), cache(self._jit)
        self._pullback, self._converts_integers = cache(self._compile_pullback), False

    def lower(self) -> jax.stages.Lowered:
        shardings = _shardings(self.inputs), _shardings(self.outputs)
        options: dict[str, Any] = {"keep_unused": True, "compiler_options": self.options}
        return jax.jit(self.program, in_shardings=shardings[:1], out_shardings=shardings[1], **options).lower(
            self.inputs
        )

    def init(self, seed: int) -> Arrays:
        if not isinstance(seed, int | np.integer) or not -(2**31) <= seed < 2**31:
            raise Error(f"the seed must be an integer of 32 bits, not {seed!r}")
        require_memory(self.mesh, self.ports.values())
        return self._initializer.call({"seed": seed})

    @cached_property
    def _initializer(self) -> "Executable":
        return Executable(best(initialization(self.compiled.final), Target()), self.mesh)

    def place(self, values: Mapping[str, Any]) -> Arrays:
        self._reject_unknown(values)
        self._reject_deleted(values)
        inputs, values = self.inputs, self._with_own_state(values)
        return {
            n: arrays.place(self.ports[n], value, inputs[n].shape, inputs[n].sharding) for n, value in values.items()
        }

    def _with_own_state(self, values: Mapping[str, Any]) -> Arrays:
        """State is donated, so it gets a copy of an array that is also another argument. XLA would fail, or hang."""
        values = dict(values)
        if self.state and len(set(ids := list(map(id, _stored(values))))) < len(ids):
            for name, own in zip(list(values), ids):
                if name in self.state and ids.count(own) > 1:
                    values[name] = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, values[name])
        return values

    def call(self, values: Arrays) -> Arrays:
        """Arrays that are already in place go straight to `jax.jit`, whose trace checks them once."""
        stored = _stored(values)
        is_ready = all(map(_is_on_devices, set(map(type, stored)))) and not any(map(methodcaller("is_deleted"), stored))
        if is_ready and not self._converts_integers:
            try:
                return self._run(values)
            except arrays.UncheckedIntegers:  # only `place` sees their values, and a trace that fails is not cached
                self._converts_integers = True
            except ValueError:  # some array is committed to another layout
                pass
        elif any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
            return self._call_in_trace(values)
        return self._run(self.place(values))

    def _run(self, values: Arrays) -> Arrays:
        """The state goes in apart, so that its buffers can be donated."""
        # JAX refuses compiler options inside the caller's own `jit`, where even an op on a constant gives a tracer.
        jitted = self._jitted(bool(self.options) and not isinstance(jax.lax.neg(0), jax.core.Tracer))
        if not self.state:
            return jitted(values, {})
        rest = self._with_own_state(values)
        return jitted(rest, {name: rest.pop(name) for name in self.state if name in rest})

    def _jit(self, has_options: bool) -> Callable[[Arrays, Arrays], Arrays]:
        require_peak(self.mesh, self.compiled)

        def model(values: Arrays, state: Arrays) -> Arrays:
            return self._wrapped(self._differentiable(self._padded(values | state)))

        options = self.options if has_options else None
        return jax.jit(model, out_shardings=_shardings(self.outputs), donate_argnums=1, compiler_options=options)

    def _call_in_trace(self, values: Arrays) -> Arrays:
        """Uneven outputs lose their padding, so that the caller's code can use them. Padded state stays padded."""
        self._reject_deleted(values)
        outputs = self._wrapped(self._differentiable(self._padded(values)))
        return {
            name: x.unpadded()
            if isinstance(x, arrays.Padded) and not isinstance(values.get(name), arrays.Padded)
            else x
            for name, x in outputs.items()
        }

    def _wrapped(self, outputs: Arrays) -> Arrays:
        return {port.name: arrays.wrap(port, outputs[port.name]) for port in self.compiled.final.outputs}

    def _padded(self, values: Arrays) -> Arrays:
        self._reject_unknown(values)
        if missing := [port for name, port in self.ports.items() if name not in values]:
            port, others = missing[0], ", ".join(port.name for port in missing[1:])
            fix = f"pass {port.name}=..." if port.kind == "input" else "model.init(seed) makes params and state"
            raise Error(
                f"the {port.kind} {port.name} is missing",
                port.span,
                notes=[f"so are {others}"] * bool(others),
                help=fix,
            )
        padded = {}
        for name, port in self.ports.items():
            value, expected = values[name], self.inputs[name]
            value = value if isinstance(value, jax.Array | arrays.Padded) else arrays.host_array(port, value)
            padded[name] = arrays.traced_array(port, value, expected.shape)
            if AxisType.Explicit in self.mesh.axis_types:
                padded[name] = jax.sharding.reshard(padded[name], expected.sharding)
        return padded

    def _reject_unknown(self, values: Mapping[str, Any]) -> None:
        for name in values:
            if name not in self.ports:
                fix = suggestion(str(name), self.ports) or f"it takes {', '.join(self.ports) or 'nothing'}"
                raise Error(f"the program has no input, param or state called {name}", help=fix)

    def _reject_deleted(self, values: Mapping[str, Any]) -> None:
        """Given such an array on several devices, XLA ends the process."""
        for name, array in zip(values, _stored(values)):
            if _is_on_devices(type(array)) and array.is_deleted():
                self._reject_unknown(values)
                raise Error(
                    f"the array given for the {self.ports[name].kind} {name} has been deleted",
                    self.ports[name].span,
                    notes=["a call takes over the arrays of its state, and returns the new state"],
                    help="pass on what the last call returned, or copy the state before a call to use it twice",
                )

    @cached_property
    def _differentiable(self) -> Callable[[Arrays], Arrays]:
        """JAX cannot differentiate loops of run-time length, so the backward pass is a program of ours.

        Both passes call such a function again, so that JAX never differentiates generated text at any order.
        """

        def forward(primals: Arrays) -> tuple[Arrays, tuple[Arrays, frozenset[str]]]:
            values = {name: primal.value for name, primal in primals.items()}
            names = (n for n, p in primals.items() if p.perturbed and self.ports[n].type.dtype.is_float)
            return differentiable(values), (values, _Names(names))

        def backward(saved: tuple[Arrays, frozenset[str]], cotangents: Arrays) -> tuple[Arrays]:
            values, wanted = saved
            seeds = {
                n: g for n, g in cotangents.items() if not isinstance(g, SymbolicZero) and g.dtype != jax.dtypes.float0
            }
            seeded = {cotangent_name(self.compiled.elaborated, name): g for name, g in seeds.items()}
            gradients = self._pullback(frozenset(seeds), wanted)._differentiable(values | seeded)
            return ({name: gradients.get(gradient_name(name)) for name in values},)

        # Under a bare `jax.grad`, a `shard_map` without `jit` would compile each of its ops by itself.
        differentiable: jax.custom_vjp[Arrays] = jax.custom_vjp(jax.jit(lambda values: self.program(values)))
        differentiable.defvjp(forward, backward, symbolic_zeros=True)
        return differentiable

    def _compile_pullback(self, seeded: frozenset[str], wanted: frozenset[str]) -> "Executable":
        graph = pullback(self.compiled.elaborated, self.compiled.final, seeded, wanted)
        return Executable(best(graph, self.compiled.target), self.mesh)


@jax.tree_util.register_static
class _Names(frozenset[str]):
    """Names that pass among a `custom_vjp`'s residuals as static data."""


def _is_on_devices(kind: type) -> bool:
    return issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)


def _stored(values: Mapping[str, Any]) -> list[Any]:
    stored = list(values.values())
    if arrays.Padded not in map(type, stored):  # most calls, which this keeps as quick as a bare `jax.jit`'s
        return stored
    return [x.array if type(x) is arrays.Padded else x for x in stored]


def _shardings(arrays: Arrays) -> Arrays:
    return {name: array.sharding for name, array in arrays.items()}
