from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import closing
from typing import TYPE_CHECKING, Any

from spmdpart.base import Error, plural, require_extra
from spmdpart.cli.hosts import add_hosts, load_on_devices
from spmdpart.cli.options import add_program, amount, natural, number, positive
from spmdpart.cli.paths import local_file
from spmdpart.cli.values import add_weights, check_destination, read_weights
from spmdpart.train.places import RunPath
from spmdpart.train.settings import WHOLE_MOMENTS, Phase, Settings

if TYPE_CHECKING:
    from spmdpart.api.model import Model
    from spmdpart.train.batches import Batches
    from spmdpart.train.folder import RunFolder
    from spmdpart.train.loop import Run

STEPS = 1000
RATES = {"adamw": 1e-3, "adafactor": 1e-2}  # Adafactor's is relative to each weight's size


def add_arguments(parser: ArgumentParser) -> None:
    add_program(parser, grad=False)
    add = parser.add_argument_group("data").add_argument
    add("--data", type=local_file, nargs="+", action="extend", required=True, metavar="FILE", help="text or arrays")
    add("--columns", type=_columns, metavar="I[,J]", help="the tab-separated columns to read, from 1")
    add("--tokenizer", type=local_file, metavar="FILE", help="a tokenizer.json (default: a checkpoint's own, or bytes)")
    add("--held-out", type=number(float, 0, 1), default=0.05, metavar="SHARE", help="of the examples (default: 0.05)")

    add = parser.add_argument_group("optimisation").add_argument
    add("--loss", default="loss", metavar="NAME", help="the scalar to minimise (default: loss)")
    add("--optimizer", choices=list(RATES), default="adamw", help="(default: adamw)")
    add("--steps", type=positive, metavar="N", help=f"(default: {STEPS})")
    add("--lr", type=amount, metavar="RATE", help="it falls to a tenth (default: 1e-3, or 1e-2 for adafactor)")
    add("--phase", type=_phase, action="append", metavar="STEPS:FROM:TO", help="a cosine; replaces --steps and --lr")
    add("--warmup", type=natural, metavar="N", help="steps of linear ramp (default: 5%% of the first phase)")
    add("--weight-decay", type=amount, default=0.0, metavar="RATE", help="(default: 0)")
    add("--clip", type=amount, default=1.0, metavar="NORM", help="of all gradients together; 0 is none (default: 1)")
    add("--accumulate", type=positive, default=1, metavar="N", help="batches in each step (default: 1)")
    add("--seed", type=natural, default=0, help="for the weights, the order of data and noise (default: 0)")
    add_weights(parser)

    group = parser.add_argument_group("the run")
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--out", type=RunPath, required=True, metavar="FOLDER", help="or a gs:// URL, for the log and the checkpoints")
    either("--resume", action="store_true", help="go on from the latest checkpoint, if there is one")
    either("--overwrite", action="store_true", help="replace the run that is in the folder, at the first checkpoint")
    add("--allow-changes", action="store_true", help="resume with other data or settings")
    add("--stop-after", type=natural, metavar="STEP", help="save and stop there, short of the schedule's end")
    add("--save-every", type=positive, default=500, metavar="N", help="steps between checkpoints (default: 500)")
    add("--keep", type=positive, default=3, metavar="N", help="how many checkpoints to keep (default: 3)")
    add("--eval-every", type=positive, default=100, metavar="N", help="steps between held-out losses (default: 100)")
    add("--eval-batches", type=positive, default=50, metavar="N", help="the most batches in each (default: 50)")
    add("--export", type=local_file, metavar="FILE", help="write the last weights as .safetensors or .npz")
    add_hosts(parser)


def run(args: Namespace) -> int:
    settings = _settings(args)
    check_destination(args.export, coming=args.out)
    require_extra("train", "training", "optax", "orbax", "tokenizers")
    args.optimizer_state, args.grad = WHOLE_MOMENTS[args.optimizer], ""  # the trainer adds the gradients
    model = load_on_devices(args)

    from spmdpart.cli.resuming import describe
    from spmdpart.cli.views.console import console, one_line, print_error
    from spmdpart.cli.views.progress import working
    from spmdpart.cli.views.training import Progress
    from spmdpart.runtime.files import write_arrays
    from spmdpart.runtime.hosts import collect, is_first, on_first
    from spmdpart.train.folder import IfExists, RunFolder
    from spmdpart.train.loop import Diverged, Intervals, Run
    from spmdpart.train.trainer import Trainer

    folder = RunFolder(args.out)
    with working("reading the data and planning the step"):
        trainer, batches = Trainer(model, settings), _batches(model, args)
        training = Run(trainer, batches, folder, describe(model, settings, batches, args))
        given = read_weights(trainer.model, args.weights) if args.weights and not args.resume else None
    on_first(lambda: _check_export(args, folder))
    last = settings.steps if args.stop_after is None else min(args.stop_after, settings.steps)
    out = console()
    out.quiet, out.soft_wrap = not is_first(), True
    with closing(folder):
        if_exists: IfExists = "resume" if args.resume else "overwrite" if args.overwrite else "refuse"
        folder.open(if_exists, trainer.model, args.keep)
        with working("loading the weights"):
            notes = _begin(training, model, args, given)
        out.print("\n".join(map(one_line, [*_overview(training), *notes])))
        progress = Progress(out, settings.steps, folder.rewind(training.step))

        def report(entry: dict[str, Any]) -> None:
            folder.append(entry)
            progress.add(entry)

        try:
            with progress.showing():
                training.train(last, Intervals(args.save_every, args.eval_every, args.eval_batches), report)
        except Diverged as error:
            if is_first():
                print_error(error)
            return 1
    if training.step:
        rest = " Add --resume to go on." * (training.step < settings.steps)
        out.print(one_line(f"Step {training.step:,} is saved in {args.out}.{rest}"))
    if training.is_stopped:
        return 128 + (training.signal or 2)
    if args.export:
        weights = collect(training.state.weights.items())
        on_first(lambda: write_arrays(args.export, weights))
        out.print(one_line(f"Its weights are in {args.export}."))
    return 0


def _settings(args: Namespace) -> Settings:
    if args.phase and (args.steps or args.lr is not None):
        raise Error("--phase sets the steps and the learning rate", help="leave out --steps and --lr")
    rate = RATES[args.optimizer] if args.lr is None else args.lr
    phases = tuple(args.phase or [Phase(args.steps or STEPS, rate, float(f"{rate / 10:.12g}"))])
    warmup = phases[0].steps // 20 if args.warmup is None else args.warmup
    options = ("optimizer", "weight_decay", "clip", "accumulate", "loss", "seed", "held_out")
    return Settings(phases, warmup, **{name: getattr(args, name) for name in options})


def _batches(model: Model, args: Namespace) -> Batches:
    from spmdpart.hub.model import PretrainedModel
    from spmdpart.train.batches import Batches
    from spmdpart.train.examples import hold_arrays, read_examples
    from spmdpart.train.text import Bytes, Tokenizer, TokenizerFile

    tokenizer: Tokenizer = TokenizerFile(args.tokenizer) if args.tokenizer else Bytes()
    if isinstance(model, PretrainedModel) and not (args.tokenizer or hold_arrays(args.data)):
        tokenizer = TokenizerFile(model.checkpoint.require("tokenizer.json"), model.checkpoint.stop_tokens())
    examples = read_examples(model.program.graph, args.data, tokenizer, args.columns, model.target)
    return Batches(examples, args.seed, args.held_out)


def _check_export(args: Namespace, folder: RunFolder) -> None:
    """Weights that no step has trained never pass for a run's, and never replace a file."""
    if args.export and args.stop_after == 0:
        if args.resume and not folder.has_checkpoint():
            raise Error(f"{args.out} has no checkpoint to export", help="give --out the folder of the run")
        if not args.resume and args.export.exists():
            raise Error(f"untrained weights would replace {args.export}", help="add --resume to export a run's")


def _begin(training: Run, model: Model, args: Namespace, given: dict[str, Any] | None) -> list[str]:
    """Give the run its first state, and say where that came from."""
    from spmdpart.cli.resuming import resume

    checkpoints = training.folder.checkpoints
    if (step := checkpoints.latest) is not None:
        return resume(training, checkpoints.record(step), model, args)
    weights = given or (read_weights(training.trainer.model, args.weights) if args.weights else {})
    names = training.trainer.abstract.weights.keys()
    weights = weights if weights.keys() >= names else model.init(args.seed) | weights
    training.start({name: weights[name] for name in names})
    return [f"{args.out} has no checkpoint, so the run starts afresh."] * args.resume


def _overview(training: Run) -> list[str]:
    from spmdpart.cli.views.summary import traffic_line
    from spmdpart.runtime.devices import describe

    model, batches, settings = training.trainer.model, training.batches, training.trainer.settings
    report, per_step, entropy = model.report(), batches.size * settings.accumulate, batches.unigram_entropy()
    epochs = settings.steps * per_step / len(batches.training)
    return [
        f"Training {plural(report['parameters'], 'weight')} on {describe(model.mesh)} ({model.compiled.final.mesh}).",
        traffic_line(report),
        f"{plural(settings.steps, 'step')} of {per_step:,} from {plural(len(batches.training), 'example')}: "
        f"{epochs:,.2f} epochs. {len(batches.held_out):,} more are held out"
        + ("." if entropy is None else f", with a unigram entropy of {entropy:.3f}."),
        *batches.examples.notes,
    ]


def _phase(text: str) -> Phase:
    if len(parts := text.split(":")) != 3:
        raise ArgumentTypeError(f"{text!r} is not like 1000:3e-4:3e-5")
    return Phase(positive(parts[0]), amount(parts[1]), amount(parts[2]))


def _columns(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]
