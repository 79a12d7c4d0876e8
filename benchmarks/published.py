"""Predictions and the search, beside training runs that others have measured and published.

python benchmarks/published.py

published/runs.json gives each run's source. published/models/ holds the models' settings, as in their config.json, from
the copies in ai-dynamo/aiconfigurator.
"""

import json
import time
from functools import cache
from pathlib import Path

import spmdpart

DATA = Path(__file__).with_name("published")


def options(hardware, batch, length):
    return {"grad": "loss", "hardware": hardware, "consts": {"B": batch, "S": length, "dtype": "bf16"}}


@cache
def searched(model, devices, *job):
    start = time.process_time()
    plans = spmdpart.find_plans(DATA / "models" / model, devices, **options(*job))["plans"]
    return plans[0] if plans else None, time.process_time() - start


def row(run):
    model, devices, job = run["model"], run["devices"], (run["hardware"], run["batch"], run["length"])
    report = spmdpart.load(DATA / "models" / model, devices=devices, parallel=run["parallel"], **options(*job)).report()
    predicted = report["predicted"]
    ratio = run["tokens_per_second_per_device"] * devices / predicted["tokens_per_second"]
    best, seconds = searched(model, devices, *job)
    gain = f"{predicted['seconds']['step'] / best['predicted']['seconds']['step']:.2f}" if best else "nothing fits"
    fit = "" if predicted["memory"]["fits"] else f", but needs {predicted['memory']['peak'] / 2**30:.0f} GiB"
    where = f"{devices} × `{run['hardware']}`"
    return model, where, run["framework"], f"`{run['parallel']}`", f"{ratio:.2f}{fit}", gain, f"{seconds:.0f}"


if __name__ == "__main__":
    print("| Model | Devices | Framework | Layout | Step, predicted over measured | `plan`'s gain | Its CPU seconds |")
    for run in json.loads((DATA / "runs.json").read_text(encoding="utf-8")):
        print("|", " | ".join(row(run)), "|", flush=True)
