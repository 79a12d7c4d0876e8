"""Finding a program or a checkpoint by its path or its name."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack, cast

from spmdpart.api.model import Model, build
from spmdpart.base import Error, Source, read_text, suggestion
from spmdpart.compiler.program import Options, SearchOptions
from spmdpart.grammar.digest import digest
from spmdpart.grammar.parser import read_source
from spmdpart.grammar.statements import LIBRARY
from spmdpart.hub.checkpoint import WEIGHTS, Checkpoint
from spmdpart.hub.config import MODELS
from spmdpart.hub.model import PretrainedModel
from spmdpart.inspect.plans import plans
from spmdpart.inspect.schema import Plans

Name = str | os.PathLike[str]


def load(path: Name, *, program: Name | None = None, **options: Unpack[Options]) -> Model:
    """Compile a `.spmd` file, a bundled example, or a Hugging Face checkpoint from a folder or the hub.

    A checkpoint runs with the bundled program for its `model_type`, or else with the file `program`.
    """
    if program is None and not _is_checkpoint(path):
        return build(*find_source(path), options)
    return PretrainedModel(find_checkpoint(path), None if program is None else Path(program), options)


def find_plans(
    path: Name,
    devices: int,
    *,
    program: Name | None = None,
    sweep: Mapping[str, Sequence[object]] | None = None,
    tpot: float | None = None,
    **options: Unpack[SearchOptions],
) -> Plans:
    """The `plans` that fit, fastest first, and `annotations` that pin the first. If none fits, `problem` says why.

    `saved` is the first as JSON data, for a file that the option `plan` reads.

    With a `sweep` of consts, each combination of their values gets its best plan, or else a place in `refused`.
    With `tpot`, the most seconds for a step, they are ranked by tokens per second, each with its best batch `B`.
    """
    return plans(*find_source(path, program), devices, sweep, cast(Options, options), tpot)


def find_source(path: Name, program: Name | None = None) -> tuple[Source, Path]:
    """The text that `load` compiles, and the folder of its imports."""
    if program is None and not _is_checkpoint(path):
        file = find_program(path)
        return read_source(file), file.parent
    return find_checkpoint(path).source(None if program is None else Path(program))


def identify(path: Name, program: Name | None = None) -> tuple[str, str | None]:
    """The digest of what `load` compiles, and the name of the bundled program that it is, if it is one."""
    source, directory = find_source(path, program)
    own, name = digest(source, directory), Path(source.name).stem
    file = examples().get(name, MODELS / f"{name}.spmd")
    is_bundled = file.is_file() and (str(file) == source.name or digest(read_source(file), file.parent) == own)
    return own, name if is_bundled else None


def files_of(path: Name, program: Name | None = None) -> list[Path]:
    """The files that `load` and its model read, and those that they would read in their place if they existed."""
    if program is None and not _is_checkpoint(path):
        return _with_imports(find_program(path))
    checkpoint = find_checkpoint(path)
    folder = checkpoint.require("config.json").parent
    index = folder / f"{WEIGHTS}.index.json"
    shards = re.findall(r'"([^"/]+)"\s*[,}]', read_text(index)) if index.is_file() else []
    files = [*folder.glob("*.json"), *(folder / name for name in {WEIGHTS, *shards})]
    return [*files, *_with_imports(Path(program or checkpoint.program()))]


def _with_imports(program: Path) -> list[Path]:
    """A search of the text is far quicker than parsing it, and at worst finds a name too many."""
    files = [program]
    for file in files:
        names = re.findall(r"\b(?:import|include)[\s\\]+(\w+)", read_text(file)) if os.path.isfile(file) else []
        files += {folder / f"{name}.spmd" for name in names for folder in (program.parent, LIBRARY)} - {*files}
    return files


def examples() -> dict[str, Path]:
    from spmdpart import examples

    return {path.stem: path for path in sorted(Path(examples.__file__).parent.glob("*.spmd"))}


def find_program(path: Name) -> Path:
    if os.path.isfile(path):
        return Path(path)
    bundled, name = examples(), os.fspath(path).removesuffix(".spmd")
    if name not in bundled:
        listing = f"the bundled examples are {', '.join(bundled)}"
        raise Error(f"there is no file or example called {os.fspath(path)}", help=suggestion(name, bundled) or listing)
    return bundled[name]


def find_checkpoint(path: Name) -> Checkpoint:
    if not _is_checkpoint(path):
        help = "give a folder that holds config.json, or a hub name such as ibm-granite/granite-3.1-1b-a400m-instruct"
        raise Error(f"{os.fspath(path)} is not a checkpoint", help=help)
    return Checkpoint(Path(path).parent if os.path.isfile(path) else path)


def _is_checkpoint(path: Name) -> bool:
    """A folder, its config.json, or a name like owner/model. A mistyped path to a program never goes to the hub."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a program is named by a string or a path, not {path!r}", help='write "model.spmd"')
    name = os.fspath(path)
    if os.path.isdir(name):  # a folder of results may be named after its example
        return name not in examples() or os.path.isfile(os.path.join(name, "config.json"))
    if os.path.isfile(name):
        return os.path.basename(name) == "config.json"
    return isinstance(path, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not name.endswith(".spmd")
