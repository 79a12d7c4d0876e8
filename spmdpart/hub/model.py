"""A model whose weights come from a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from spmdpart.api.model import Model, parsed
from spmdpart.base import Error
from spmdpart.compiler.program import Options, Program
from spmdpart.grammar.checkpoints import Field, StoredName
from spmdpart.hub.checkpoint import Checkpoint
from spmdpart.hub.config import head_prefixes, is_own_format
from spmdpart.ir import Port
from spmdpart.machine import Target
from spmdpart.passes.whole.derive import initialization

if TYPE_CHECKING:
    from spmdpart.hub.weights import Located, Weights

_log = logging.getLogger(__name__)


class PretrainedModel(Model):
    """It needs only config.json until `init`. `program` replaces the bundled one."""

    def __init__(self, checkpoint: Checkpoint, program: Path | None, options: Options) -> None:
        self._is_own_format = is_own_format(checkpoint.config)
        source, directory = checkpoint.source(program)
        super().__init__(*parsed(source, directory, options))
        self.checkpoint, self._config = checkpoint, source.config
        # A user's program may want only a part of the model, as the multi-token head does.
        is_head = (options.get("consts") or {}).get("multi_token")
        self._is_whole = not (program or is_head or self._is_own_format)

    def init(self, seed: int = 0) -> dict[str, Any]:
        """The checkpoint's weights on the devices. State and params without `from` start as in any model."""
        from spmdpart.hub.weights import Weights
        from spmdpart.runtime.devices import require_memory

        require_memory(self.mesh, self.inputs.values())
        weights = Weights(self.checkpoint)
        found, placed = self.locate(weights), {}
        for number, tensor in enumerate(found, 1):
            _log.info("weight %d of %d, %s", number, len(found), name := tensor.port.name)
            placed[name] = weights.place(tensor._replace(port=self.inputs[name]), self.executable.inputs[name])
        return placed | self.fresh(seed)

    def locate(self, weights: Weights) -> list[Located]:
        """Where the checkpoint holds each param and state, once all of it is known to fit the program."""
        if wrong := weights.entries.corrections(self._config.settings):
            message = (
                f"the weights contradict {' and '.join(wrong)} in {self._config.file}, from which this was compiled"
            )
            raise Error(message, help="load it again: now that the weights are on disk, they decide")
        found = [weights.locate(port, names) for port in self.program.graph.inputs if (names := self._names(port))]
        if self._is_whole:
            weights.require_all_located(head_prefixes(self._config.settings))
        return found

    def _names(self, port: Port) -> Sequence[StoredName]:
        """A quantised folder holds every param under its own name: whole, or with its first index."""
        if self._is_own_format and (port.checkpoint or port.kind == "param"):
            return [
                StoredName((port.name,), 0),
                *[StoredName((f"{port.name}.", Field((1,))), 1)] * bool(port.type.rank),
            ]
        return cast(Sequence[StoredName], port.checkpoint or ())

    def fresh(self, seed: int = 0) -> dict[str, Any]:
        """The state and the params that the checkpoint does not hold."""
        final = self.compiled.final
        graph = initialization(replace(final, inputs=tuple(port for port in final.inputs if not self._names(port))))
        return Model(Program(graph), Target(), self.mesh)(seed=seed) if graph.outputs else {}
