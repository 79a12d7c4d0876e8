"""What many tests share: sample values, a model's collectives, and an independent count of XLA's traffic."""

import math
import re
from collections import Counter
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from spmdpart.ir.types import DType
from spmdpart.machine.hardware import Hardware, Level

# Options for XLA where speed does not matter. They spare it the work of making good machine code.
QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}

# Slow enough that tiny programs are worth overlapping, with compute and traffic in balance.
SLOW = Hardware("slow", dict.fromkeys(DType, 1e7), 2**30, 1e12, (Level("link", None, 1e6, 0),))
LAGGING = replace(SLOW, levels=(Level("link", None, 1e6, 1e-3),))

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = (?P<type>\(.*?\)|\S+) (?P<op>[\w-]+)\((?P<rest>.*)$")
_KINDS = {
    "all-gather": "AllGather",
    "all-reduce": "AllReduce",
    "all-to-all": "AllToAll",
    "collective-permute": "CollectivePermute",
    "reduce-scatter": "ReduceScatter",
}


def sample(model, seed=0):
    """Standard normal floats, small natural numbers and fair coins for everything that the model takes."""
    rng = np.random.default_rng(seed)

    def draw(dtype, shape):
        if dtype.is_float:
            return rng.standard_normal(shape).astype(jnp.dtype(dtype.numpy_name))
        return rng.integers(2 if dtype == "bool" else 4, size=shape).astype(dtype.numpy_name)

    return {name: draw(*port.type) for name, port in model.inputs.items()}


def kinds(model):
    """The kinds of the model's collectives, in order."""
    return [collective["kind"] for collective in model.report()["collectives"]]


def assert_close(actual, wanted, tolerance=1e-4):
    """Each of `wanted`, by name, up to the rounding of sums."""
    for name, value in wanted.items():
        got, value = np.asarray(actual[name], np.float64), np.asarray(value, np.float64)
        assert got.shape == value.shape, f"{name} has the shape {got.shape}, not {value.shape}"
        scale = max(1, np.abs(value[np.isfinite(value)]).max(initial=0))
        np.testing.assert_allclose(got, value, rtol=0, atol=tolerance * scale, err_msg=name)


def xla_bytes(compiled):
    """The bytes that one device receives in a `jax.stages.Compiled`. On CPU, bf16 travels as f32."""
    return round(sum(xla_traffic(compiled).values()))


def xla_traffic(compiled):
    """The same, for each kind of collective. It is read from the optimised HLO, with loops counted for each trip."""
    return _traffic(compiled.as_text(), counts_trips=True)


def written_bytes(lowered):
    """The bytes of the collectives in a `jax.stages.Lowered`, before XLA optimises it. Each counts once."""
    return round(sum(_traffic(lowered.compiler_ir("hlo").as_hlo_module().to_string(), counts_trips=False).values()))


def _traffic(hlo, counts_trips):
    computations, entry = {}, None
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            instructions = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif computations and (instruction := _INSTRUCTION.match(line)):
            instructions.append(instruction)

    def traffic_of(name):
        total = Counter()
        for type, op, rest in (instruction.groups() for instruction in computations[name]):
            if op in _KINDS:
                total[_KINDS[op]] += _received(op, _size(type), rest)
                continue
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            for callee in set(re.findall(r"%([\w.-]+)", rest.partition(")")[2])) & computations.keys():
                for kind, size in traffic_of(callee).items():
                    assert trips or op != "while" or not counts_trips, "a collective stands in a loop of unknown length"
                    total[kind] += size * (int(trips[1]) if trips else 1)
        return total

    return traffic_of(entry)


def _size(type):
    """The bytes in an HLO type such as (f32[4,8]{1,0}, pred[2]{0})."""
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", type)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def _received(op, result, attributes):
    if op == "collective-permute":
        return result
    n = _group_size(attributes.partition("replica_groups=")[2])
    return result * (n - 1) / n * {"all-reduce": 2, "reduce-scatter": n}.get(op, 1)


def _group_size(groups):
    """HLO writes groups in three ways: {{0,1},{2,3}}, [2,2]<=[4] and mesh['a'=2,'b'=4] {'a','b':(1)2}."""
    if groups.startswith("{"):
        return groups.partition("}")[0].count(",") + 1
    if groups.startswith("["):
        return int(groups.partition("]")[0].rpartition(",")[2])
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", groups.partition("]")[0]))
    members = re.search(r"\{(.*?)\}", groups)[1]
    return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", members))
