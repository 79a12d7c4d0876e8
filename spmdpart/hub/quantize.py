"""Quantising a checkpoint, one layer's tensor at a time, into a folder that keeps the program's own names."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np
from numpy.typing import NDArray

from spmdpart.base import Error, replacing
from spmdpart.compiler.program import Options
from spmdpart.hub.checkpoint import WEIGHTS, Checkpoint, read_json
from spmdpart.hub.config import OWN_METHOD, OWN_VERSION, head_prefixes, is_own_format
from spmdpart.hub.model import PretrainedModel
from spmdpart.hub.rounding import rounded, smoothing_of
from spmdpart.hub.weights import Weights
from spmdpart.ir import I8, Port
from spmdpart.runtime.files import write_arrays

KINDS = "w8", "w8a8", "w4a8"
CALIBRATION_TOKENS = 2**13
# An expert's own statistics count in full from so many rows. While one is rarer, calibration reads on.
ENOUGH_ROWS, MOST_TOKENS = 64, 8 * CALIBRATION_TOKENS
CACHE_HEADROOM = 1.25  # over the largest key or value that calibration saw
SHARD_BYTES = 2**31
COPIED = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "generation_config.json"

Arrays = Mapping[str, NDArray[Any]]
_log = logging.getLogger(__name__)


class Quantized(NamedTuple):
    """`tokens` are those that calibration read, and `rare_experts` those that got too few of them."""

    bytes_before: int
    bytes_after: int
    tokens: int
    rare_experts: int


def quantize(
    checkpoint: Checkpoint,
    to: str,
    out: str | os.PathLike[str],
    texts: Iterable[tuple[NDArray[Any], NDArray[Any]]] = (),
    program: Path | None = None,
    **options: Unpack[Options],
) -> Quantized:
    """Write the folder `out`, whole or not at all. `texts` are batches of tokens and their masks, all of one shape."""
    if to not in KINDS:
        raise Error(f"there is no quantisation called {to}", help=f"use {', '.join(KINDS)}")
    if is_own_format(checkpoint.config):
        raise Error(f"{checkpoint.name} is quantised already", help="start from the checkpoint that it was made from")
    if "quantized" in (options.get("consts") or {}):
        raise Error("quantize sets the const quantized itself", help="leave it out")
    if os.path.exists(out) and not (os.path.isdir(out) and not os.listdir(out)):
        raise Error(f"{out} exists already", help="remove it, or choose another folder")
    stored, has_head = checkpoint.tensors(), head_prefixes(checkpoint.config.settings)
    copied = [checkpoint.find("tokenizer.json"), *map(checkpoint.optional, COPIED)]

    def model(**consts: object) -> PretrainedModel:
        return PretrainedModel(checkpoint, program, options | {"consts": {**(options.get("consts") or {}), **consts}})

    parts = [{}, *[{"multi_token": True}] * any(name.startswith(has_head) for name in stored)]
    pairs = [(model(task="logits", **part), model(task="logits", quantized=to, **part)) for part in parts]
    statistics, tokens = _calibrated(model, texts)
    if to != "w8" and not tokens:
        raise Error(f"{to} needs text to calibrate on", help="give some with --data, like what the model will read")
    settings = read_json(checkpoint.require("config.json")) | stored.corrections(checkpoint.config.settings)
    settings["quantization_config"] = {
        "quant_method": OWN_METHOD,
        "version": OWN_VERSION,
        "to": to,
        "calibrated": tokens > 0,
    }
    with replacing(Path(out)) as folder:
        folder.mkdir(parents=True)
        after = _write_shards(folder, _tensors(checkpoint, pairs, statistics))
        (folder / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
        for path in filter(None, copied):
            shutil.copyfile(path, folder / path.name)
    before = sum(file.stat().st_size for file in {tensor.file for tensor in stored.values()})
    return Quantized(before, after, tokens, _rare_experts(statistics))


def _calibrated(model: Any, texts: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> tuple[Arrays, int]:
    """The program's statistics after it has read enough of the texts, and how many tokens that took."""
    running, values, statistics, count = None, {}, {}, 0
    for tokens, mask in texts:
        if running is None:
            running = model(task="logits", B=tokens.shape[0], S=tokens.shape[1], calibrates=True)
            values = running.init()
        outputs, count = running(**values, tokens=tokens, mask=mask), count + int(mask.sum())
        values |= {name: outputs[name] for name in running.executable.state}
        statistics = {name: np.array(values[name]) for name in running.executable.state}
        _log.info("calibrating: %d tokens", count)
        if count >= (MOST_TOKENS if _rare_experts(statistics) else CALIBRATION_TOKENS):
            break
    if wrong := [name for name, found in statistics.items() if not np.isfinite(found).all()]:
        raise Error(f"calibration found {wrong[0]} not finite", help="check the weights, and the tokens' ids")
    return statistics, count


def _rare_experts(statistics: Arrays) -> int:
    return sum(int((uses < ENOUGH_ROWS).sum()) for name, uses in statistics.items() if name.endswith(".uses"))


def _tensors(
    checkpoint: Checkpoint, pairs: list[tuple[PretrainedModel, PretrainedModel]], statistics: Arrays
) -> Iterator[tuple[str, NDArray[Any]]]:
    weights, done = Weights(checkpoint), set[str]()
    for wide, narrow in pairs:
        wanted = {port.name: port for port in narrow.program.graph.inputs}
        unstored = [name for name, port in wanted.items() if port.kind == "param" and not port.checkpoint]
        has_own = any(port.name in unstored for port in wide.program.graph.inputs)  # making them takes a plan
        fresh = {name: x for name, x in wide.fresh().items() if name in unstored} if has_own else {}
        yield from ((name, np.asarray(x)) for name, x in fresh.items() if name not in done)
        done |= fresh.keys()
        for located in wide.locate(weights):
            if (name := located.port.name) in done:
                continue
            done.add(name)
            _log.info("quantising %s", name)
            if wanted[name].type.dtype is not I8 or f"{name}.scale" not in wanted:
                yield name, weights.read(located, ())
                continue
            matrix = _Matrix(name, wanted, statistics)
            for index in np.ndindex(located.port.type.shape[: matrix.is_stacked]):
                for suffix, part in matrix.rounded(weights.read(located, index), index).items():
                    yield ".".join([name + suffix, *map(str, index)]), part
    for name, peaks in statistics.items():
        if name.endswith(".peaks"):
            yield name.removesuffix("peaks") + "scale", np.where(peaks > 0, peaks * np.float32(CACHE_HEADROOM / 127), 1)


class _Matrix:
    """A param to round, with what the quantised program's own params say of its dimensions."""

    def __init__(self, name: str, wanted: Mapping[str, Port], statistics: Arrays) -> None:
        type, steps, smoothing = wanted[name].type, wanted.get(f"{name}.steps"), wanted.get(f"{name}.smoothing")
        self.name, self.rank = name, type.rank - wanted[f"{name}.scale"].type.rank
        self.groups = steps.type.shape[-1] if steps else 0
        self.is_stacked = type.rank > 2 and not (smoothing and smoothing.type.rank == self.rank)
        unseen = None if smoothing is None else np.zeros(smoothing.type.shape, np.float32)  # as in a multi-token head
        self.powers = None if unseen is None else statistics.get(f"{name}.powers", unseen)
        self.uses = statistics.get(f"{name}.uses")
        self.shares_input = self.uses is None and f"{name.removesuffix('wi')}wo.uses" in statistics

    def rounded(self, weights: NDArray[Any], index: tuple[int, ...]) -> dict[str, NDArray[Any]]:
        found, factors = {}, np.ones((), np.float32)
        if self.powers is not None:
            peaks = self.powers[index] ** (1 / 8)
            if peaks.ndim == self.rank:
                factors = np.asarray(smoothing_of(weights, peaks, len(weights) if self.shares_input else 1))
            else:
                factors = np.asarray(jax.vmap(smoothing_of)(weights, peaks))
            if self.uses is not None:
                factors = factors ** np.minimum(self.uses[index] / ENOUGH_ROWS, 1, dtype=np.float32)[..., None]
            found[".smoothing"] = factors
            factors = factors if peaks.ndim == self.rank else factors[:, None]
        found |= jax.device_get(rounded(weights, factors, self.rank, self.groups))
        if not np.isfinite(found[".scale"]).all():
            raise Error(f"{self.name} has weights that are not finite", help="check the checkpoint")
        return found


def _write_shards(folder: Path, tensors: Iterable[tuple[str, NDArray[Any]]]) -> int:
    """Gives their bytes."""
    files: dict[str, str] = {}
    shard: dict[str, NDArray[Any]] = {}

    def flush() -> None:
        file = f"model-{len(set(files.values())) + 1:05}.safetensors"
        write_arrays(folder / file, shard)
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(x.nbytes for x in shard.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        shard[name] = tensor
    flush()
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": files}), encoding="utf-8")
    return sum((folder / file).stat().st_size for file in set(files.values()))
