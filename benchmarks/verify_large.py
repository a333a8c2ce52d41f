"""`planner verify` on plans too large to run, as a table: python benchmarks/verify_large.py."""

import sys
import time

from planner.workflows.inputs.resolve import gather_inputs
from planner.workflows.planning.estimate import estimate_plan
from planner.workflows.planning.verify import verify

PLANS = (
    ("llama-3.2-1b", 8, 4096, {"zero": 0}),
    ("llama-3.1-8b", 64, 8192, {"zero": 3}),
    ("llama-3.1-8b", 64, 32768, {"zero": 3, "cp": 8}),
    ("llama-3.1-8b", 32, 4096, {"zero": 3, "tp": 2, "pp": 2, "recompute": "selective"}),
    ("mixtral-8x7b", 64, 4096, {"zero": 3, "recompute": "full"}),
    ("llama-3.1-70b", 1024, 8192, {"zero": 3, "recompute": "full"}),
)


def main() -> int:
    print("| plan | gradient error | bytes, worst kind | tensors | predicted | seconds |\n|---|---|---|---|---|---|")
    failures = []
    for model, devices, seq_len, fix in PLANS:
        settings = {"devices": devices, "seq_len": seq_len, "global_batch": 1024, "target": "pytorch", "fix": fix}
        start, name = time.perf_counter(), f"{model} on {devices:,} at {seq_len:,} tokens"
        result = verify(estimate_plan(gather_inputs(model, "dgx-h100", settings)), timeout_s=600)
        assert result
        failures += [f"{name}: {failure}" for failure in result.failures]
        if (trial := result.trial) and (full := result.rehearsal):
            worst = max(abs(each.bytes / each.predicted_bytes - 1) for each in full.collectives if each.predicted_bytes)
            layout = ",".join(f"{key}={value}" for key, value in fix.items())
            memory = f"{full.peak_allocated_gib:.1f} GiB | {full.predicted_peak_allocated_gib:.1f} GiB"
            seconds = time.perf_counter() - start
            print(
                f"| {name}, `{layout}` | {trial.gradient_error:.0e} | {worst:.2%} | {memory} | {seconds:.0f} |",
                flush=True,
            )
    print(*failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
