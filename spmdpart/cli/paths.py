"""The files that a command reads and writes. They are compared before it starts, so that no output replaces one."""

import os
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from spmdpart.base import Error
from spmdpart.train.places import RunPath, is_url, run_parts

# The options that name what a command writes. Every other option whose value is a path names what it reads.
OUTPUTS = ("out", "export", "save")


class Use(NamedTuple):
    """`path` is a file or a folder, and `run` the training run that it is a part of, if any."""

    option: str
    path: Path
    run: Path | None = None


def local_file(text: str) -> Path:
    """An option's type."""
    if is_url(text):
        raise ArgumentTypeError(f"{text} is a URL, which only a training run's folder can be")
    return Path(text)


def check_outputs(args: Namespace) -> None:
    uses = [use for name, value in vars(args).items() for use in _uses(f"--{name}", value)]
    if not (outputs := [use for use in uses if use.option[2:] in OUTPUTS]):
        return
    inputs = [*(use for use in uses if use not in outputs), *_program_uses(args)]
    for output, other in [*product(outputs, inputs), *combinations(outputs, 2)]:
        # A run can start from its own weights, since `--overwrite` keeps them until it has saved new ones.
        is_same_run = output.run and other.run and _identity(output.run) == _identity(other.run)
        if not is_same_run and (_is_within(output.path, other.path) or _is_within(other.path, output.path)):
            message = f"{output.option} {output.run or output.path} would write over {other.path}"
            raise Error(f"{message}, which is used for {other.option}", help=f"choose another {output.option}")


def _uses(option: str, value: object) -> Iterator[Use]:
    if isinstance(value, list | tuple):
        yield from (use for item in value for use in _uses(option, item))
    elif isinstance(value, RunPath) and not is_url(value):
        is_file = option[2:] not in OUTPUTS and not os.path.isdir(value)
        yield from [Use(option, Path(value))] if is_file else (Use(option, p, Path(value)) for p in run_parts(value))
    elif isinstance(value, Path):
        yield Use(option, value)


def _program_uses(args: Namespace) -> Iterator[Use]:
    """What is named by a word that need not be a path."""
    if "file" not in args:
        return
    from spmdpart.hub.loading import files_of
    from spmdpart.machine.profile import bundled_profiles

    yield from (Use("the program", file) for file in files_of(args.file, args.program))
    if name := args.hardware:
        bundled = bundled_profiles().get(name.lower(), Path(name))
        yield Use("--hardware", Path(name) if os.path.isfile(name) else bundled)


def _is_within(path: Path, other: Path) -> bool:
    """Whether `path` is `other` or lies in it, by any link or spelling. A device or a pipe holds nothing to lose."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        return False
    real = Path(os.path.realpath(path))
    return _identity(other) in map(_identity, [real, *real.parents])


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
