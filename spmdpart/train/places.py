"""The names in a run's folder. Every command uses them, so this module imports nothing heavy."""

import re
from pathlib import Path

LOG = "log.jsonl"
CHECKPOINTS = "checkpoints"
# A second place for a log and checkpoints, where `--overwrite` starts. The run is there while it holds the mark.
SPARE, MARK = ".spmdpart-replacement", "whole"


class RunPath(str):
    """An option's type for what can be a run's folder. It stays text, since `Path` would garble a URL."""


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]*://", name))


def run_parts(folder: str) -> list[Path]:
    """All that a run reads and writes in a local folder. Other files can lie beside them."""
    return [Path(folder, name) for name in (LOG, CHECKPOINTS, SPARE)]
