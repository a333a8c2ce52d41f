"""Real training steps of a tiny model on gloo, through the example scripts and the exported code."""

import json
import multiprocessing.connection
import os
import runpy
import socket
import sys
from unittest import mock

import torch
import traffic
import transformers
from checking import same
from saving import check_held, watch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

TOLERANCE = {"fp32": 1e-4, "bf16": 0.04}  # of a loss near 5
ADAMW = {"betas": (0.8, 0.97), "weight_decay": 0.05}  # as seeded.py fills in settings.sh
TIMEOUT_S = 120


def make_model(case):
    """Save the tiny model, and return its losses over two steps of AdamW in one process."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**case.model, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(os.environ["MODEL"])
    shape = (case.job.global_batch, case.job.seq_len)
    tokens = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    norms = [weight for name, weight in model.named_parameters() if "norm" in name]  # which Trainer does not decay
    others = [weight for name, weight in model.named_parameters() if "norm" not in name]
    groups = [{"params": others}, {"params": norms, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=float(os.environ["LEARNING_RATE"]), **ADAMW)
    if (case.folder / "ds_config.json").exists() and not case.layout.zero and case.job.precision == "bf16":
        # DeepSpeed's wrapper for 16-bit weights without ZeRO makes its state by a step on zero gradients.
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
    (first := model(tokens, labels=tokens).loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    (case.folder / "reference.json").write_text(json.dumps([first.item(), model(tokens, labels=tokens).loss.item()]))


def become_rank(case, rank, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": case.devices, "LOCAL_WORLD_SIZE": case.devices}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    log = os.open(case.folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())


def save_traffic(case, counted):
    (case.folder / "traffic.json").write_text(json.dumps({"calls": counted.calls, "bytes": counted.bytes}))


def check_traffic(case):
    if case.traffic is not None:
        traffic.compare(case.traffic, json.loads((case.folder / "traffic.json").read_text()))


class SecondStep(transformers.TrainerCallback):
    """Counts its collectives. The first step's include those that set training up."""

    counted = traffic.Traffic()

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            self.counted.__enter__()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.counted.__exit__(None, None, None)


def watch_blocks(case):
    build = LlamaDecoderLayer.__init__

    def build_watched(block, config, number):
        build(block, config, number)
        watch(case, number, block)

    LlamaDecoderLayer.__init__ = build_watched


def run_rank(case, rank, port):
    become_rank(case, rank, port)
    if case.held and rank % case.layout.dp == 0:
        watch_blocks(case)
    callbacks = [*transformers.trainer.DEFAULT_CALLBACKS, *([SecondStep] if case.traffic is not None else [])]
    with mock.patch.object(transformers.trainer, "DEFAULT_CALLBACKS", callbacks):
        script = runpy.run_path(case.arguments[0], run_name="__main__")
    if case.layout.pp > 1:
        module = script["engine"].module
        blocks = sum(type(layer).__name__ == "Block" for layer in module.forward_funcs)
        same(blocks, case.blocks[module.stage_id], "this rank's blocks")
        losses = script["losses"]
    else:
        trainer = script["trainer"]
        same(trainer.get_total_train_batch_size(trainer.args), case.job.global_batch, "the global batch")
        same(trainer.state.epoch, 1, "passes over three global batches")
        arguments = trainer.args
        same((arguments.adam_beta1, arguments.adam_beta2), ADAMW["betas"], "the betas")
        same((arguments.weight_decay, arguments.save_steps), (0.05, 77), "the weight decay and the checkpoints")
        trained = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
        same({"lora_" in name for name in trained}, {case.job.adapter == "lora"}, "whether just adapters are trained")
        first = min(int(name.partition("layers.")[2].partition(".")[0]) for name in trained if "layers." in name)
        same(first, case.job.frozen_layers, "the first block that is trained")
        embedded = trainer.model.get_input_embeddings()(torch.zeros(1, 1, dtype=torch.long)) if first else None
        assert embedded is None or not embedded.requires_grad, "the frozen blocks have a backward pass"
        if case.layout.compression != "none":
            hook = trainer.model_wrapped._get_ddp_logging_data()["comm_hook"]
            same(hook, {"fp16": "fp16_compress_hook", "powersgd": "powerSGD_hook"}[case.layout.compression], "the hook")
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if rank == 0:
        (case.folder / "losses.json").write_text(json.dumps(losses))
        save_traffic(case, SecondStep.counted)


def in_processes(case, calls):
    """Forked, so that the libraries are imported once for all cases."""
    processes = [multiprocessing.get_context("fork").Process(target=call, args=arguments) for call, *arguments in calls]
    for process in processes:
        process.start()
    running = list(processes)
    while running and not any(process.exitcode for process in processes):
        if not multiprocessing.connection.wait([process.sentinel for process in running], TIMEOUT_S):
            break
        running = [process for process in running if process.is_alive()]
    for process in running:
        process.kill()
    logs = "".join(path.read_text()[-1500:] for path in sorted(case.folder.glob("rank*.log")))
    assert all(process.exitcode == 0 for process in processes), f"a rank failed or hung:\n{logs}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def take_steps(case):
    os.environ.setdefault("MODEL", str(case.folder / "model"))  # a pipeline's settings.sh has none
    port = free_port()
    in_processes(case, [(make_model, case)])
    in_processes(case, [(run_rank, case, rank, port) for rank in range(case.devices)])
    losses, reference = (json.loads((case.folder / name).read_text()) for name in ("losses.json", "reference.json"))
    print(f"  {case.folder.name}: losses {[round(loss, 3) for loss in losses]}", flush=True)
    assert len(losses) == 3 and losses[2] < losses[0], f"the loss does not fall: {losses}"
    if case.layout.pp == 1:  # a pipeline starts from its own random weights
        whole = (case.job.optimizer, case.job.adapter, case.job.frozen_layers) == ("adamw", "none", 0)
        for step in range(2 if whole else 1):
            assert abs(losses[step] - reference[step]) < TOLERANCE[case.job.precision], f"one process has {reference}"
    check_traffic(case)
    check_held(case)
