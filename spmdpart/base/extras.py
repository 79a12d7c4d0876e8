"""The packages that only some commands need."""

from importlib.util import find_spec

from spmdpart.base.errors import Error


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    if missing := [package for package in packages if not find_spec(package)]:
        raise Error(
            f"{purpose} needs packages that are not installed: {', '.join(missing)}",
            help=f"in your clone of spmdpart, run: pip install '.[{extra}]'",
        )
