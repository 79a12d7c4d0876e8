"""A drawn program. Its expressions are also Python, which is how the reference runs them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from drawing.reference import JAX, NUMPY


class Assign(NamedTuple):
    """The reference runs `clean` instead, if the expression holds NaN or inf that must have no effect."""

    names: str
    expression: str
    clean: str | None = None

    def lines(self):
        return [f"{self.names} = {self.expression}"]

    def run(self, scope):
        exec(f"{self.names} = {(self.clean or self.expression).replace('?', 'open')}", scope)
        if self.names in scope.get("nudges", ()):
            scope[self.names] = scope[self.names] + scope["nudges"][self.names]


class Repeat(NamedTuple):
    counter: str
    trips: int
    options: str
    body: list

    def lines(self):
        return [f"repeat {self.counter} in {self.trips} {self.options} {{", *_indented(self.body), "}"]

    def run(self, scope):
        for trip in range(self.trips):
            scope[self.counter] = trip
            run(self.body, scope)


class Remat(NamedTuple):
    function: str
    argument: str
    results: str
    body: list

    def lines(self):
        definition = [
            f"def {self.function}({self.argument}) {{",
            *_indented(self.body),
            f"    return {self.results}",
            "}",
        ]
        return [*definition, f"{self.results} = remat({self.function})({self.argument})"]

    def run(self, scope):
        run(self.body, scope)


def _indented(statements):
    return [f"    {line}" for statement in statements for line in statement.lines()]


def run(statements, scope):
    for statement in statements:
        statement.run(scope)
    return scope


class Input(NamedTuple):
    kind: str
    dtype: str
    layout: str | None
    value: np.ndarray


@dataclass
class Program:
    """`outputs` and `gradients` map names to layouts. `options` go to `spmdpart.compile`."""

    mesh: dict
    inputs: dict = field(default_factory=dict)
    body: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)
    gradients: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=dict)  # of the computed tensors among `gradients`
    is_narrow: bool = False  # whether any value has 16 bits

    def __repr__(self):
        return f"\n{self.text}" + "".join(f"# {name}={value}\n" for name, value in self.options.items() if value)

    @property
    def text(self):
        def on(layout):
            return f" on {layout}" if layout else ""

        lines = [
            "mesh " + ", ".join(f"{axis} = {size}" for axis, size in self.mesh.items()),
            *(f"{x.kind} {name}: {x.dtype}{list(x.value.shape)}{on(x.layout)}" for name, x in self.inputs.items()),
            *(line for statement in self.body for line in statement.lines()),
            *(f"output {name}{on(layout)}" for name, layout in self.outputs.items()),
            *(f"output d{name}{on(layout)} = grad(loss, {name})" for name, layout in self.gradients.items()),
        ]
        return "\n".join(lines) + "\n"

    @property
    def values(self):
        return {name: x.value for name, x in self.inputs.items()}

    def scope(self, functions):
        return functions | {axis: axis for axis in self.mesh}

    def results(self, values, functions=NUMPY):
        """The outputs and the new state."""
        scope = run(self.body, self.scope(functions) | values)
        return {
            name: scope[name] for name in [*self.outputs, *(n for n, x in self.inputs.items() if x.kind == "state")]
        }

    def results_and_gradients(self, values, functions=JAX):
        """The gradient by a computed tensor is that by zeros which are added to it."""

        def loss(floats):
            nudges = {name: x for name, x in floats.items() if name not in values}
            results = self.results(values | floats | {"nudges": nudges}, functions)
            return results["loss"], results

        targets = {name: values[name] if name in values else np.zeros(self.shapes[name]) for name in self.gradients}
        gradients, results = jax.grad(loss, has_aux=True)(targets)
        return results, {f"d{name}": gradient for name, gradient in gradients.items()}
