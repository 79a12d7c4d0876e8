"""Reading a hardware profile: a bundled one by its name, or a TOML file."""

import math
import os
import tomllib
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any

from spmdpart.base import Error, parse_bytes, read_text, suggestion
from spmdpart.ir import BF16, F32, DType
from spmdpart.machine.hardware import Hardware, Level

FOLDER = Path(__file__).parent / "profiles"


def bundled_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def load_hardware(name: str | os.PathLike[str] | Hardware) -> Hardware:
    if isinstance(name, Hardware):
        return name
    bundled = bundled_profiles()
    listing = f"give a TOML file, or one of {', '.join(bundled)}"
    if not isinstance(name, str | os.PathLike):
        raise Error(f"hardware must be a name or a path, not {name!r}", help=listing)
    path = Path(name) if os.path.isfile(name) else bundled.get(os.fspath(name).lower())
    if path is None:
        raise Error(f"there is no hardware called {os.fspath(name)}", help=suggestion(str(name), bundled) or listing)
    text = read_text(path)
    try:
        return _hardware(path.stem, tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise Error(f"cannot read the profile {path}: {error}", help="it must be TOML") from None
    except Error as error:
        raise Error(f"{path}: {error.message}", help=error.help or f"see {bundled['h100']} for an example") from None


def memory_size(size: object) -> int:
    """A number of bytes, or a text such as 80GiB."""
    return round(_number("memory", parse_bytes(size) if isinstance(size, str) else size))


def _hardware(name: str, data: dict[str, Any]) -> Hardware:
    optional = ["name", "op_latency", "ragged_all_to_all", "cpu", "kernels", "sustained", "half_rate_size", "reserved"]
    _check_keys("the profile", data, ["flops", "memory", "memory_bandwidth", "levels"], optional)
    _check_keys("flops", data["flops"], [F32], list(DType))
    if not (isinstance(data["levels"], list) and data["levels"]):
        raise Error("the profile needs a [[levels]] table for each level of its network")
    levels = tuple(map(_level, data["levels"]))
    sizes = [level.devices or math.inf for level in levels]
    if any(fast >= slow for fast, slow in pairwise(sizes)) or len({level.name for level in levels}) < len(levels):
        raise Error("each level must have its own name, and join more devices than the one before it")
    if data.get("kernels") not in (None, "hopper", "tpu", "xla"):
        raise Error(f"kernels must be hopper, tpu or xla, not {data['kernels']!r}")
    memory = memory_size(data["memory"]) - (memory_size(data["reserved"]) if "reserved" in data else 0)
    if memory <= 0 or not 0 < (sustained := _number("sustained", data.get("sustained", 1), least=0)) <= 1:
        raise Error("reserved must be less than memory" if memory <= 0 else "sustained must be above 0 and at most 1")
    return Hardware(
        str(data.get("name", name)),
        {dtype: _number(f"flops.{dtype}", _rate(data["flops"], dtype)) for dtype in DType},
        memory,
        _number("memory_bandwidth", data["memory_bandwidth"]),
        levels,
        _number("op_latency", data.get("op_latency", 0), least=0),
        _flag(data, "ragged_all_to_all"),
        _flag(data, "cpu"),
        kernels=data.get("kernels"),
        sustained=sustained,
        half_rate_size=_number("half_rate_size", data.get("half_rate_size", 0), least=0),
    )


def _rate(flops: dict[str, object], dtype: DType) -> object:
    """A type that the profile leaves out is converted: one of 8 bits to bf16, and any other to f32."""
    return flops.get(dtype, _rate(flops, BF16) if dtype.is_quantised else flops[F32])


def _level(data: dict[str, Any]) -> Level:
    _check_keys(
        "a level", data, ["name", "bandwidth", "latency"], counts := ["devices", "torus_dimensions", "wraps_from"]
    )
    for key in counts:
        if key in data and not (type(data[key]) is int and data[key] >= 1):
            raise Error(f"{key} must be a positive integer, not {data[key]!r}")
    bandwidth, latency = _number("bandwidth", data["bandwidth"]), _number("latency", data["latency"], least=0)
    return Level(str(data["name"]), data.get("devices"), bandwidth, latency, *(data.get(key, 0) for key in counts[1:]))


def _check_keys(what: str, table: object, required: Collection[str], optional: Collection[str]) -> None:
    if not isinstance(table, dict):
        raise Error(f"{what} must be a table, not {table!r}")
    known = list(dict.fromkeys([*required, *optional]))
    if unknown := [key for key in table if key not in known]:
        raise Error(f"{what} cannot have {unknown[0]}", help=suggestion(unknown[0], known) or f"use {', '.join(known)}")
    if missing := [key for key in required if key not in table]:
        raise Error(f"{what} needs a value for {missing[0]}")


def _flag(table: dict[str, Any], key: str) -> bool:
    if not isinstance(value := table.get(key, False), bool):
        raise Error(f"{key} must be true or false, not {value!r}")
    return value


def _number(what: str, value: object, least: int = 1) -> float:
    if isinstance(value, bool) or not (isinstance(value, int | float) and least <= value < 1e30):
        raise Error(f"{what} must be a finite number of at least {least}, not {value!r}")
    return float(value)
