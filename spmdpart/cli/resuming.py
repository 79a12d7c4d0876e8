"""What a checkpoint records of a `train` command, and whether another command may go on from it."""

import json
import zlib
from argparse import Namespace
from dataclasses import asdict

from spmdpart.api.model import Model
from spmdpart.base import Error
from spmdpart.cli.options import assignments
from spmdpart.compiler.saved import SavedPlan
from spmdpart.hub.checkpoint import read_json
from spmdpart.hub.loading import identify
from spmdpart.hub.model import PretrainedModel
from spmdpart.train.batches import Batches
from spmdpart.train.examples import hold_arrays
from spmdpart.train.format1 import TextData, completed
from spmdpart.train.loop import Run
from spmdpart.train.record import Described, Record, compare, files_digest
from spmdpart.train.settings import Settings


def describe(model: Model, settings: Settings, batches: Batches, args: Namespace) -> Described:
    """All that decides the losses."""
    described = asdict(settings) | {"batch_size": batches.size, "data": batches.digest(), "files": None, "config": None}
    described["program"], described["bundled"] = identify(args.file, args.program)
    if not hold_arrays(args.data):
        paths, columns, tokenizer, ends = _text(model, args)
        described["files"] = files_digest([*paths, *filter(None, [tokenizer])], [columns, sorted(ends)])
    if isinstance(model, PretrainedModel):
        config = read_json(model.checkpoint.require("config.json"))
        meant = {key: value for key, value in config.items() if not key.startswith(("_", "transformers_version"))}
        described["config"] = zlib.crc32(json.dumps(meant, sort_keys=True).encode())
    consts = (SavedPlan.read(args.plan).data["consts"] if args.plan else {}) | assignments("--set", args.set, "S=512")
    described |= {f"set {name}": text for name, text in consts.items()}
    return dict(json.loads(json.dumps(described)))


def resume(training: Run, record: Record, model: Model, args: Namespace) -> list[str]:
    """Go on from a checkpoint, and return notes on what has changed since."""
    old, new = record.settings, training.settings
    if old["optimizer"] != new["optimizer"]:
        fix = f"start a new run from its weights, with --weights {args.out}"
        raise Error(f"the run has the state of {old['optimizer']}, which {new['optimizer']} cannot use", help=fix)
    if record.checksums is None:
        old = completed(old, new, lambda: _text(model, args), model.program.graph)
    changes, notes = compare(old, new)
    if changes and not args.allow_changes:
        fix = "repeat its command with --resume, or add --allow-changes if you mean them"
        raise Error(f"{args.out} was trained with other settings", notes=changes, help=fix)
    added = {}
    if new["bundled"] and not changes and (names := training.trainer.abstract.weights.keys() - record.types.keys()):
        added = {name: x for name, x in model.init(args.seed).items() if name in names}
        notes.append(f"The bundled program has gained weights, which start as in a new run: {', '.join(added)}.")
    training.resume(record, added)
    return [f"Resuming after step {record.step:,}.", *notes, *(f"Changed: {change}." for change in changes)]


def _text(model: Model, args: Namespace) -> TextData:
    if isinstance(model, PretrainedModel) and not args.tokenizer:
        checkpoint = model.checkpoint
        return TextData(args.data, args.columns, checkpoint.require("tokenizer.json"), checkpoint.stop_tokens())
    return TextData(args.data, args.columns, args.tokenizer)
