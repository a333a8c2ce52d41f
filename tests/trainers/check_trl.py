"""Exports against TRL's parser; then SFT and DPO on two ranks, from launch.sh on, with nothing edited.

`PRETRAINED=HuggingFaceTB/SmolLM2-135M-Instruct nox -s "trainers(trl)"` trains that in place of a tiny model.
"""

import importlib
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from checking import check_all, same
from stepping import free_port

PAIRS = [("The cat", " sat on the mat.", " mat the on."), ("A dog", " ran to the park.", " park ran a.")] * 2
TIMEOUT_S = 400
# At the end, DDP can free a gloo group whose thread still waits for the GIL, and hang. A pause lets it end.
GENTLE_EXIT = """
import os, time
if "RANK" in os.environ:
    import torch.distributed as dist
    destroy = dist.destroy_process_group
    dist.destroy_process_group = lambda *group: (time.sleep(1), destroy(*group))
"""
LONG = " ".join(["the cat sat on the mat"] * 400)  # more tokens than the plan's length


def parsed(case):
    """The script's arguments. DeepSpeed's own config is checked with DeepSpeed."""
    _, module, *words = case.arguments
    same(module, f"trl.scripts.{case.job.task}", "the script")
    parser = importlib.import_module(module).make_parser()
    with mock.patch.dict(os.environ):
        return parser.parse_args_and_config([*words, "--use_cpu", "--deepspeed", ""], fail_with_unknown_args=True)


def check(case):
    job, layout = case.job, case.layout
    _, training, model, _ = parsed(case)
    batch = training.per_device_train_batch_size * training.gradient_accumulation_steps * layout.dp
    same((training.max_length, batch), (job.seq_len, job.global_batch), "the length and the batch")
    same(bool(training.activation_checkpointing), layout.recompute == "full", "recomputation")
    offloads = (training.activation_checkpointing_kwargs or {}).get("offload", False)
    same(offloads, layout.offload == "checkpoints", "offloaded checkpoints")
    fsdp = training.fsdp_plugin_args or {}
    is_sharded = bool(layout.zero) and not (case.folder / "ds_config.json").exists()
    found = [fsdp.get(key) for key in ("fsdp_version", "reshard_after_forward", "state_dict_type")]
    same(found, [2, layout.zero == 3, "FULL_STATE_DICT"] if is_sharded else [None] * 3, "FSDP")
    same(bool(fsdp.get("cpu_offload")), is_sharded and layout.offload == "parameters", "offload")
    lora = trl.get_peft_config(model)
    same(lora and (lora.r, lora.use_dora), (job.adapter_rank, job.dora) if job.adapter != "none" else None, "LoRA")
    same((model.load_in_4bit, model.load_in_8bit), (job.adapter == "qlora", job.frozen_dtype == "int8"), "the base")


def make_model(case):
    """A tiny model with a tokenizer of the data's words, unless MODEL is pretrained."""
    if os.environ.get("PRETRAINED") or Path(os.environ["MODEL"]).exists():
        return
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    texts = [LONG, *map("".join, PAIRS)]
    words.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["<unk>", "<s>", "</s>"]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(os.environ["MODEL"])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**case.model)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(os.environ["MODEL"])


def rows_of(case):
    if case.job.task == "dpo":
        return [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
    return [{"text": prompt + chosen} for prompt, chosen, _ in PAIRS]


def launched(case, *arguments):
    """Each step's loss. PyTorch lies outside this environment, which so lacks the torchrun command."""
    tools = case.folder / "bin"
    (tools / "torchrun").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m torch.distributed.run "$@"\n')
    given = {"PATH": os.pathsep.join((str(tools), str(Path(sys.executable).parent), os.environ["PATH"]))}
    command = ["bash", case.folder / "launch.sh", "--use_cpu", "--ddp_backend", "gloo", "--logging_steps", "1"]
    (tools / "sitecustomize.py").write_text(GENTLE_EXIT)
    given |= {"MASTER_PORT": free_port(), "PYTHONPATH": str(tools)}
    done = subprocess.run(
        [*command, *arguments], env=os.environ | given, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert done.returncode == 0, done.stderr[-3000:]
    state = json.loads((case.folder / "output" / "checkpoint-4" / "trainer_state.json").read_text())
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


def train_by_script(case):
    output = case.folder / "output"
    datasets.Dataset.from_list(rows_of(case)).to_json(case.folder / "data" / "train.jsonl")
    losses = launched(case)
    assert losses[-1] < losses[0], losses
    same(torch.load(output / "training_args.bin", weights_only=False).world_size, 2, "ranks")
    if case.job.task == "sft" or os.environ.get("PRETRAINED"):
        shutil.rmtree(output / "checkpoint-4")
        resumed = launched(case, "--resume_from_checkpoint", str(output / "checkpoint-2"))
        torch.testing.assert_close(resumed, losses, rtol=1e-3, atol=0)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(output)
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    print(f"{case.folder.name}: losses {', '.join(f'{loss:.3f}' for loss in losses)}", flush=True)


def train_by_planned(case):
    """In this one process, and so with half of the plan's batch."""
    planned = runpy.run_path(str(case.folder / "planned.py"))
    rows = rows_of(case)
    more = {}
    if case.job.task == "sft":
        more = {"trainer_class": trl.SFTTrainer, "eval_dataset": datasets.Dataset.from_list([{"text": LONG}])}
    elif case.job.task == "distill":
        tokens = torch.arange(8)
        rows = [{"input_ids": tokens, "labels": tokens}] * 4
        more = {"build_model": lambda: perturbed(planned["load_model"]())}
    arguments = {"use_cpu": True, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "learning_rate": 1e-3}
    trainer = planned["trainer"](train_dataset=datasets.Dataset.from_list(rows), arguments=arguments, **more)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0], losses
    if case.job.task == "sft":
        same(len(trainer.eval_dataset[0]["input_ids"]), case.job.seq_len, "a long sample's tokens")
        trained = {"mlp" in name for name, weight in trainer.model.named_parameters() if weight.requires_grad}
        same(trained, {False}, "whether an MLP is trained")


def perturbed(model):
    """A student that differs from its teacher."""
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(4)
    return model


def train(case):
    make_model(case)
    (train_by_script if case.job.target == "trl" else train_by_planned)(case)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    sys.exit(bool(check_all(train, "steps") + check_all(check)))
