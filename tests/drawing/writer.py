"""A program while it is drawn. Each line is run in NumPy at once, which gives its shape and bounds its values.

Rounding must never decide a comparison, so inputs are multiples of a quarter, and whatever jumps or has a kink is
applied only to `exact` tensors. That also makes ties common.
"""

import math
import re
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from drawing.program import Assign, Input, Program
from drawing.reference import NUMPY

MESHES = [(2,), (3,), (4,), (6,), (8,), (2, 2), (4, 2), (2, 4), (2, 3), (3, 2), (2, 2, 2), (1, 4), (3, 1, 2)]
LARGEST_VALUE = 200


class Style(NamedTuple):
    """`is_plain` programs are those that `jax.jit` takes: straight-line, with even and fully stated layouts."""

    sizes: tuple = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16)
    meshes: tuple = tuple(MESHES)
    most_entries: int = 4000
    is_plain: bool = False


class Tensor(NamedTuple):
    name: str
    shape: tuple
    kind: str  # NumPy's: f, i or b
    is_exact: bool
    is_narrow: bool  # whether it may have 16 bits

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)


class Unfit(Exception):
    """The step that was drawn gives something empty, huge or not finite."""


class Writer:
    def __init__(self, rng, style):
        self.rng, self.style, self.data = rng, style, np.random.default_rng(rng.getrandbits(32))
        self.program = Program(dict(zip("abc", rng.choice(style.meshes))))
        self.floats = ["f32"] if style.is_plain or rng.random() < 0.8 else ["f32", rng.choice(["bf16", "f16"])]
        self.scope, self.block = self.program.scope(NUMPY), self.program.body
        self.tensors, self.visible, self.used, self.loops = {}, [], set(), []
        self.depth, self.count, self.stage_axis, self.twins = 0, 0, None, []

    def chance(self, probability):
        return self.rng.random() < probability

    def choice(self, *options):
        return self.rng.choice(options)

    def size(self):
        return self.rng.choice(self.style.sizes)

    def shape(self, rank):
        shape = [self.size() for _ in range(rank)]
        while math.prod(shape) > self.style.most_entries:
            shape[shape.index(max(shape))] //= 2
        return tuple(shape)

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def layout(self, shape, may_be_open=True, without=None):
        dims, mesh = [[] for _ in shape], self.program.mesh
        for axis in self.rng.sample(list(mesh), len(mesh)) if shape else ():
            dim = self.rng.randrange(len(shape))
            is_even = shape[dim] % math.prod(mesh[other] for other in [*dims[dim], axis]) == 0
            if self.chance(0.75) and axis != without and (is_even or not self.style.is_plain):
                dims[dim].append(axis)
        rest = "__?" if may_be_open else "_"
        entries = [f"({', '.join(axes)})" if len(axes) > 1 else "".join(axes) or self.choice(*rest) for axes in dims]
        return f"[{', '.join(entries)}]"

    def pin(self, shape):
        return self.layout(shape, without=self.stage_axis)

    def port_layout(self, shape):
        if self.style.is_plain:
            return self.layout(shape, may_be_open=False)
        return self.layout(shape) if self.chance(0.8) else None

    def declare(self, shape, kind="f", low=-4, high=5, role=None):
        """A new input, whose integers are from `low` to below `high`. In a loop it may be a slice of a stack."""
        if self.loops and self.chance(0.5):
            (counter, trips), loops, self.loops = self.loops[-1], self.loops, []
            stack = self.declare((trips, *shape), kind, low, high)
            self.loops = loops
            return self.let(f"{stack}[{counter}]", "moves")
        if math.prod(shape) > 4 * self.style.most_entries:
            raise Unfit
        value = self.data.integers(low, high, shape)
        value = np.asarray({"f": value / 4, "i": value, "b": value > -2}[kind])
        dtype = {"f": "f32" if role else self.rng.choice(self.floats), "i": "i32", "b": "bool"}[kind]
        name, role = self.name("x"), role or self.choice("input", "param" if kind == "f" else "input")
        self.program.inputs[name] = Input(role, dtype, self.port_layout(shape), value)
        self.scope[name], self.tensors[name] = value, Tensor(name, tuple(shape), kind, True, dtype in ("bf16", "f16"))
        return self.tensors[name]

    def pick(self, kinds="f", ranks=range(5), exact=False):
        """An operand, most often the newest that fits."""
        fitting = [x for x in self.visible if x.kind in kinds and x.rank in ranks and x.is_exact >= exact]
        if fitting:
            return fitting[-1] if self.chance(0.7) else self.rng.choice(fitting)
        rank = self.rng.choice([rank for rank in [0, 1, 2, 2, 2, 3, 3, 4] if rank in ranks])
        self.visible.append(self.declare(self.shape(rank), self.choice(*kinds, kinds[0], kinds[0])))
        return self.visible[-1]

    def like(self, shape, kind="f", exact=False):
        """An operand of this shape. In a pipeline it is new, since one from the body might mix the rows."""
        fitting = [x for x in self.visible if (x.shape, x.kind) == (tuple(shape), kind) and x.is_exact >= exact]
        is_old = fitting and self.chance(0.7) and not self.stage_axis
        return self.rng.choice(fitting) if is_old else self.declare(shape, kind)

    def broadcastable(self, shape):
        return [1 if self.chance(0.2) else size for size in shape][self.choice(0, 0, 0, 1, 2) :]

    def write(self, names, expression, clean=None):
        """Add a line. Gives the tensors that it reads."""
        statement = Assign(names, expression, clean)
        with np.errstate(all="ignore"):
            statement.run(self.scope)
        self.block.append(statement)
        return [self.tensors[word] for word in re.findall(r"\w+", expression) if word in self.tensors]

    def let(self, expression, effect="adds", results=1, also_reads=(), clean=None):
        """Bind new tensors. The expression `moves` entries, `adds` and multiplies them, or `rounds` them."""
        names = [self.name("v") for _ in range(results)]
        operands = [*self.write(", ".join(names), expression, clean), *also_reads]
        self.used.update(x.name for x in operands)
        is_narrow = any(x.is_narrow for x in operands) or "f16" in expression
        is_exact = all(x.is_exact for x in operands) and (effect == "moves" or (effect == "adds" and not is_narrow))
        for name in names:
            self.register(name, is_exact, is_narrow)
        return self.tensors[names[0]]

    def register(self, name, is_exact, is_narrow):
        value = np.asarray(self.scope[name])
        if not 0 < value.size <= self.style.most_entries or value.ndim > 4 or not np.abs(value).max() < LARGEST_VALUE:
            raise Unfit
        kind = value.dtype.kind
        is_exact = kind != "f" or (is_exact and not np.any(value * 64 % 1))
        self.tensors[name] = Tensor(name, value.shape, kind, is_exact, is_narrow and kind == "f")
        self.visible.append(self.tensors[name])

    def attempt(self, step):
        """Take a step, or leave the program as it was."""
        sizes, inputs, used = (len(self.block), len(self.visible)), dict(self.program.inputs), set(self.used)
        loops = self.loops
        try:
            step(self)
        except Unfit:
            del self.block[sizes[0] :], self.visible[sizes[1] :]
            self.program.inputs, self.used, self.loops = inputs, used, loops
            return False
        return True

    def unused(self, tensors):
        return [x for x in tensors if x.name not in self.used and x.name not in self.program.inputs]

    @contextmanager
    def nested(self):
        """Lines go to a new block, which it yields. The block's tensors end with it."""
        outer = self.block, self.visible, self.loops, self.depth, self.stage_axis
        self.block, self.visible, self.loops, self.depth = [], list(self.visible), list(self.loops), self.depth + 1
        try:
            yield self.block
        finally:
            self.block, self.visible, self.loops, self.depth, self.stage_axis = outer
