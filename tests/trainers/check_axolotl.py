"""Exports against Axolotl's schema and its validators, with the command line's values as its loader adds them."""

import sys
import warnings
from pathlib import Path

import fire
import yaml
from axolotl.integrations.liger.args import LigerArgs
from axolotl.utils.schemas.config import AxolotlInputConfig
from axolotl.utils.schemas.fsdp import FSDPConfig
from checking import check_all, same


class Config(AxolotlInputConfig, LigerArgs):
    pass


def check(case):
    job, layout = case.job, case.layout
    _, _, path, *words = case.arguments
    written = yaml.safe_load(Path(path).read_text())
    written |= fire.Fire(lambda **overrides: overrides, words, serialize=lambda _: None)
    known = {*Config.model_fields, *(field.alias for field in Config.model_fields.values())}
    same({*written} - known, set(), "unknown keys")
    same({*written.get("fsdp_config", ())} - {*FSDPConfig.model_fields}, set(), "unknown keys of FSDP")
    config = Config(**written)
    batch = config.micro_batch_size * config.gradient_accumulation_steps * layout.dp
    same((config.sequence_len, batch), (job.seq_len, job.global_batch), "the length and the batch")
    same((config.adapter or "none", config.rl == "dpo"), (job.adapter, job.task == "dpo"), "the adapter and the task")
    same(config.gradient_checkpointing, layout.recompute == "full", "recomputation")
    same(bool(config.liger_fused_linear_cross_entropy), layout.loss == "chunked", "the loss")
    same(config.model_dump()["datasets"][0]["path"], "my data.jsonl", "the data")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(bool(check_all(check)))
