"""A plan as a file: its options, its decisions, and every strategy, so that no planner has to find them again."""

import json
import os
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from spmdpart.base import Error, read_text
from spmdpart.compiler.compile import Compiled, compile, decided
from spmdpart.compiler.decisions import Decisions
from spmdpart.compiler.parallel import Parallel
from spmdpart.compiler.program import Options, Program
from spmdpart.grammar.elaborate import constant_expression
from spmdpart.ir import DType, Graph, Mesh, Node, Value, leading_to, walk
from spmdpart.machine import Hardware, Target
from spmdpart.machine.hardware import Level
from spmdpart.passes.layout.choices import Choice, choices_of

FORMAT = 1
REPLAN = "run `spmdpart plan --save` again"


def saved_form(program: Program, compiled: Compiled, options: Options) -> dict[str, Any]:
    """As JSON data. `options` are those that the program was elaborated with."""
    target, decisions = compiled.built_for, compiled.decisions
    assert target.hardware
    plan = {
        "format": FORMAT,
        "grad": options.get("grad"),
        "consts": {name: _spelled(value) for name, value in (options.get("consts") or {}).items()},
        "layouts": dict(options.get("layouts") or {}),
        "target": target._asdict() | {"hardware": asdict(target.hardware), "at_hand": target.backend},
        "decisions": decisions._replace(choices=choices_of(compiled.plan.strategies))._asdict(),
        "digests": {
            "forward": _forward_digest(decided(program, decisions._replace(pipeline=None))),
            "elaborated": _digest(compiled.elaborated.nodes),
            "final": _digest(compiled.final.nodes),
        },
    }
    return dict(json.loads(json.dumps(plan))) | {"checksum": _checksum(plan)}


@dataclass(frozen=True)
class SavedPlan:
    path: Path
    data: dict[str, Any]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "SavedPlan":
        try:
            data = json.loads(read_text(Path(path)))
            version, checksum = data["format"], data.pop("checksum")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Error(f"{path} is no saved plan", help="`spmdpart plan --save FILE` writes one") from None
        if version != FORMAT:
            raise Error(f"{path} is a plan of format {version!r}, and this version reads {FORMAT}", help=REPLAN)
        if checksum != _checksum(data):
            raise Error(f"{path} has changed since it was saved", help=REPLAN)
        return cls(Path(path), data)

    @property
    def decisions(self) -> Decisions:
        given = Decisions(**{name: _tupled(value) for name, value in self.data["decisions"].items()})
        mesh, parallel = given.mesh and Mesh(*given.mesh), given.parallel and Parallel(*given.parallel)
        return given._replace(mesh=mesh, parallel=parallel, choices=tuple(Choice(*c) for c in given.choices))

    @property
    def target(self) -> Target:
        machine = self.data["target"]["hardware"]
        flops = {dtype: machine["flops"][dtype] for dtype in DType}
        hardware = Hardware(**machine | {"flops": flops, "levels": tuple(Level(*level) for level in machine["levels"])})
        return Target(**self.data["target"] | {"hardware": hardware})

    def completing(self, options: Options) -> Options:
        """The options that elaborate the plan's program. The caller's own consts and loss come first."""
        if clash := [name for name in ("mesh", "parallel", "devices", "layouts") if options.get(name)]:
            raise Error(f"a saved plan has its own {clash[0]}", help="leave that option out")
        consts = {name: constant_expression(text) for name, text in self.data["consts"].items()}
        own: Options = {"consts": {**consts, **(options.get("consts") or {})}, "layouts": self.data["layouts"]}
        own["grad"] = self.data["grad"] if options.get("grad") is None else options["grad"]
        own["optimizer_state"] = self.target.optimizer_state if self.data["grad"] else None
        if parallel := self.decisions.parallel:
            return own | {"parallel": str(parallel), "devices": parallel.devices}
        return own | {"mesh": self.decisions.mesh}

    def require_fit(self, program: Program) -> None:
        if _forward_digest(program.graph) != self.data["digests"]["forward"]:
            note = "the program, its consts or its checkpoint's config differ from those that it was made for"
            raise Error(f"the plan in {self.path} no longer fits the program", notes=[note], help=REPLAN)

    def compiled(self, program: Program, target: Target) -> Compiled:
        """`target` only prices it. A trainer's program keeps all strategies, and one with no gradients its weights'."""
        decisions = self.decisions
        if bool(self.data["grad"]) != any(port.follows for port in program.graph.outputs):
            decisions = decisions._replace(choices=tuple(choice for choice in decisions.choices if choice.is_weight))
        found = compile(program, self.target, decisions)
        digests = self.data["digests"]
        if _digest(found.elaborated.nodes) == digests["elaborated"] and _digest(found.final.nodes) != digests["final"]:
            note = "this version builds another program from the same choices"
            raise Error(f"the plan in {self.path} no longer fits the program", notes=[note], help=REPLAN)
        given = {name: value for name, value in target._asdict().items() if value and name in ("hardware", "memory")}
        return replace(found, target=self.target._replace(**given))


def _forward_digest(graph: Graph) -> int:
    return _digest(leading_to((port.value for port in graph.outputs if not port.follows), graph.nodes))


def _digest(nodes: Iterable[Node]) -> int:
    """Of the ops, their types and how they are joined, but not of names or lines."""
    numbers: dict[Value, int] = {}
    rows = [
        (
            node.op.name,
            node.op.attributes,
            [(numbers.setdefault(x, len(numbers)), str(x.type)) for x in node.inputs + node.outputs],
        )
        for node, _ in walk(nodes)
    ]
    return _checksum(rows)


def _checksum(data: object) -> int:
    """Of the values, whatever their spelling: tools that reformat JSON write 1.0 as 1."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(data), parse_int=float), sort_keys=True).encode())


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _spelled(value: object) -> str:
    """A const as `--set` takes it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if type(value) is str:
        return json.dumps(value, ensure_ascii=False)
    return str(value.__name__ if isinstance(value, type) else value)
