"""Traces every causal model type of transformers at its default size: python benchmarks/trace_causal.py [TYPE...].

A type counts if its trace has the parameters that transformers builds. Each runs in a fork of this process, and its
time is that fork's processor time and this process's imports. `--every N` takes each Nth type.
"""

import argparse
import multiprocessing
import signal
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

from planner import PlannerError
from planner.runtime.trace.trace import trace_config

LEAST_SHARE = 0.9
LIMIT_S = 15
GIVE_UP_S = 40
UNBUILT = "unbuilt"


class TooSlow(BaseException):
    pass


def give_up(*_: object) -> None:
    raise TooSlow


def config_of(family: str) -> dict[str, object]:
    return {"model_type": family, "architectures": [CLASSES[family]]}


def built_parameters(family: str) -> int:
    """By transformers alone."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family))
    return sum(each.numel() for each in model.parameters())


def outcome(family: str) -> tuple[str, float, str]:
    """Whether it is exact, unbuilt or failed; the seconds; and the cause or a remark."""
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, GIVE_UP_S)
    start = time.process_time()
    cause = ""
    try:
        model = trace_config(config_of(family), family).model
    except PlannerError as error:
        cause = error.message
    except TooSlow:
        cause = f"over {GIVE_UP_S} s"
    except Exception as error:
        cause = f"a fault of the tracer: {error!r}"
    signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = time.process_time() - start
    try:
        built = built_parameters(family)
    except Exception as error:
        return UNBUILT, seconds, f"transformers cannot build its default config: {error!r}"
    if cause:
        return "failed", seconds, cause
    if model.parameters != built:
        return "failed", seconds, f"{model.parameters:,} parameters, not {built:,}"
    idle = model.idle_parameters / built
    remarks = [f"{built:,} parameters in {model.blocks} blocks"]
    remarks += [f"{idle:.0%} never ran"] * (idle > 0.01) + ["at one length"] * model.fixed_seq_len
    return "exact", seconds, ", ".join(remarks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(CLASSES))
    parser.add_argument("--every", type=int, default=1)
    options = parser.parse_args()
    families = options.types[:: options.every]
    trace_config({"model_type": "gpt2", "n_layer": 1}, "imports")
    imports_s = time.process_time()
    rows = []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for family, (status, seconds, remark) in zip(families, pool.imap(outcome, families), strict=True):
            print(f"{family:28}{status:8}{imports_s + seconds:5.1f} s  {remark:.220}", flush=True)
            rows.append((status, imports_s + seconds))
    built = sum(status != UNBUILT for status, _ in rows)
    times = sorted(seconds for status, seconds in rows if status == "exact")
    print(f"{len(times)} of the {built} types that transformers builds are exact ({len(times) / built:.0%}).")
    print(
        f"Median {times[len(times) // 2]:.1f} s with {imports_s:.1f} s of imports; longest {times[-1]:.1f} s;", end=" "
    )
    print(f"{sum(seconds > LIMIT_S for seconds in times)} over {LIMIT_S} s.")
    return len(times) < LEAST_SHARE * built


if __name__ == "__main__":
    sys.exit(main())
