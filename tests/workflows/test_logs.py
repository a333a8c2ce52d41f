"""The lines are written after each trainer's own format strings, with figures chosen to be checked by hand."""

from statistics import median

import pytest

from planner.workflows.measurements.logs.log import Size, steady
from planner.workflows.measurements.logs.read import read_log

SIZE = Size(global_batch=32, seq_len=8192, devices=8)
NEW_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB. GPU  has a total capacty of 79.15 GiB "
    "of which 0 bytes is free. Process 7 has 78.00 GiB memory in use. Of the allocated memory 70.00 GiB is allocated "
    "by PyTorch, and 7.62 GiB is reserved by PyTorch but unallocated.\n"
)
OLD_OOM = (
    "RuntimeError: HIP out of memory. Tried to allocate 3.00 GiB (GPU 5; 31.75 GiB total capacity; 28.25 GiB already "
    "allocated; 1.95 GiB free; 28.28 GiB reserved in total by PyTorch)\n"
)


def megatron(*times_ms, batch=32, first=1):
    line = " iteration {}/ 99 | consumed samples: 1 | elapsed time per iteration (ms): {} | global batch size: {} |\n"
    return "".join(line.format(10 * step, time_ms, batch) for step, time_ms in enumerate(times_ms, first))


def titan(step, rate, memory=50.0):
    return f"[titan] \x1b[31mstep: {step:2}  \x1b[32mloss:  9.9  memory: {memory}GiB(63.0%)  \x1b[34mtps: {rate}\n"


def engine(step, rate):
    rates = f"RunningAvgSamplesPerSec=9.0, CurrSamplesPerSec={rate}"
    return f"epoch=0/micro_step={step}/global_step={step}, {rates}, MemAllocated=3.9GB, MaxMemAllocated=22.5GB\n"


def bar(step, rate, title="", total=800, clock="00:10"):
    return f"\r{title}  2%|▏    | {step}/{total} [{clock}<10:00, {rate}]"


TWO_SECONDS = {
    "megatron": megatron(9000, 2000, 2000),
    "a checkpoint's pause": megatron(9000, 2000, 7000, 2000, 2000),
    "a ramp": megatron(900, 500, 500, batch=8) + megatron(2100, 2000, 2000, first=4),
    "a restart": megatron(9000, 5000, 5000, 5000, 5000) + megatron(9000, 2000, 2000),
    "after a failure": megatron(9000) + NEW_OOM + "using world size: 8\n" + megatron(9000, 2000, 2000),
    "argonne": "".join(f" iteration= {n}/ 9 | elapsed_time_per_iteration_ms=2000.0 |\n" for n in (1, 2, 3)),
    "titan": titan(1, 900) + titan(10, "16,384") * 2 + titan(20, 9).replace("step", "validate step") + titan(30, 16384),
    "deepspeed": engine(10, 4) + engine(20, 16) + engine(30, 16.0),
    "deepspeed 0.5": "".join(f"0/{step}, SamplesPerSec=16.0\n" for step in (10, 20, 30)),
    "pipeline": "".join(f"steps: {n} loss: 10.65 iter time (s): 2.000 samples/sec: 16.0\n" for n in (1, 2, 3)),
    "tqdm": bar(30, "9.0s/it", "Map:", 50) + bar(1, "9.0s/it") + bar(20, " 0.50it/s") + bar(40, "5it/s", total=60),
    "tqdm early": bar(1, "60s/it", clock="01:00") + bar(2, "30s/it", clock="01:02") + bar(12, "4s/it", clock="01:22"),
    "tokens": "".join(f"{{'num_input_tokens_seen': {n * 2**18}, 'train_runtime': '{9 + 2 * n}'}}\n" for n in (1, 3, 5)),
    "summary": "{'train_runtime': '200', 'train_samples_per_second': '16', 'train_steps_per_second': '0.5'}",
    "table": "  train_runtime  = 0:03:20.00\n  train_samples_per_second =  16.0\n",
    "train.py": "".join(f"step {n}: loss 1.0 in {time} s\n" for n, time in enumerate((9.0, 4.0, 2.0, 2.0, 2.0), 1)),
}


@pytest.mark.parametrize("prefix", ["", "[default0]:", " 3: ", "[1,0]<stdout>:", "16:49:33.632", "> "])
@pytest.mark.parametrize("name", TWO_SECONDS)
def test_the_steady_step_is_found_behind_any_prefix(name, prefix):
    printed = read_log("".join(prefix + line for line in TWO_SECONDS[name].splitlines(True)), "log", SIZE)
    assert median(each.step_time_s for each in steady(printed.log.intervals)) == pytest.approx(2)
    assert not printed.failure


@pytest.mark.parametrize(
    "text", [megatron(9000), megatron(9000, 8000, 4000, 2000, 900), titan(1, 900), bar(2, "9s/it")]
)
def test_a_warm_up_is_not_steady(text):
    assert not steady(read_log(text, "log", SIZE).log.intervals)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (NEW_OOM, (70.5, 79.15, 0)),
        (NEW_OOM.replace("Process 7", "Process 6 has 8.00 GiB memory in use. Process 7"), (70.5, 79.15, 8)),
        (OLD_OOM, (31.25, 31.75, 0)),
        ("ncclUnhandledCudaError: Call failed. Cuda failure 2 'out of memory'", (None, None, 0)),
    ],
)
def test_a_failure_gives_a_lower_bound(text, expected):
    assert read_log(text, "log", SIZE).failure == expected


def test_megatrons_peak_is_the_fullest_ranks_after_the_first_step():
    line = "[Rank {}] (after {} iterations) memory (MB) | max allocated: 2 | reserved: 3 | max reserved: {}\n"
    log = read_log(
        megatron(1) + line.format(0, 1, 512) + line.format(0, 2, 2048) + line.format(4, 2, 1024), "", SIZE
    ).log
    assert (log.peak_memory_gib, log.memory_kind, log.memory_ranks) == (2, "reserved", 2)


@pytest.mark.parametrize(
    "mesh",
    [
        "Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]",
        "Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=4, cp=1, tp=2, ep=1",
    ],
)
def test_torchtitans_mesh_gives_the_degrees(mesh):
    log = read_log(mesh, "log", SIZE).log
    assert (log.layout["dp"], log.layout["tp"], log.job["devices"]) == (4, 2, 8)
