"""What is to be trained, and how: the inputs that are never searched."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Literal

from pydantic import Field, model_validator

from planner.files import Record
from planner.plan.precision import PRECISIONS, Precision, PrecisionName

MAX_SEQ_LEN = 16_777_216

Optimizer = Literal["adamw", "adamw-8bit", "adafactor", "sgd", "muon"]
AttentionKernel = Literal["unfused", "flash1", "flash2", "flash3", "cudnn"]
Choice = bool | int | float | str


class Job(Record):
    """A value left as None is filled in from the model and the cluster, and the plan lists it as assumed."""

    seq_len: int | None = Field(None, gt=0, le=MAX_SEQ_LEN, description="tokens per sequence")
    global_batch: int | None = Field(None, gt=0, le=2**31, description="sequences or samples per optimizer step")
    precision: PrecisionName | None = Field(None, description="fp32, fp16, bf16 or fp8; bf16 if the device has it")
    target: str = Field("any", description="the trainer to plan for (`planner list targets`), or any")
    trainer_version: str | None = Field(
        None, coerce_numbers_to_str=True, description="the trainer's release; by default the newest that is supported"
    )
    optimizer: Optimizer = Field("adamw", description="adamw, adamw-8bit, adafactor, sgd (with momentum) or muon")
    attention: AttentionKernel | None = Field(
        None, description="unfused, flash1, flash2, flash3 or cudnn; by default the trainer's own"
    )
    compile: bool = Field(False, description="whether torch.compile fuses each block")
    adapter: Literal["none", "lora", "qlora"] = Field("none", description="none, lora or qlora, on the blocks' matmuls")
    adapter_rank: int = Field(16, gt=0, le=4096, description="the adapters' rank")
    frozen_layers: int = Field(0, ge=0, description="leading blocks that are not trained, with the embedding")
    images: int | None = Field(None, ge=0, le=4096, description="in a sample, for a model with a vision tower")
    image_size: int | None = Field(None, ge=16, le=16384, description="pixels on a side of a square of the same area")
    audio_seconds: float | None = Field(
        None, ge=0, le=86400, description="in a sample, for a model with an audio tower"
    )
    freeze_tower: bool = Field(False, description="whether the vision or audio tower is frozen; its projector is not")
    mtp_layers: int = Field(0, ge=0, le=8, description="multi-token prediction layers after the last block")
    mean_document_len: int | None = Field(
        None, gt=0, description="tokens, if packed documents attend only within themselves"
    )
    router_imbalance: float = Field(1.2, ge=1, le=64, description="the busiest expert rank's tokens over the mean")
    memory_margin: float = Field(0.05, ge=0, lt=1, description="the share of device memory that a plan leaves free")
    search_effort: float = Field(1, ge=1, le=1000, description="so many times the search's usual budget of work")
    fix: dict[str, Choice | list[Choice]] = Field({}, description="layout keys pinned to a value or a list")
    allow: list[str] = Field([], description="lossy or stale methods that the search may use")
    tokens: int | None = Field(None, gt=0, le=10**18, description="tokens (or samples) in the run, for days and cost")
    checkpoint_s: float = Field(30, ge=0, le=1e6, description="how long saving a checkpoint holds up training")
    restart_s: float = Field(300, ge=0, le=1e6, description="from a failure to training again")

    @property
    def arithmetic(self) -> Precision:
        """The precision as an object. The job's defaults must have been filled in."""
        assert self.precision
        return PRECISIONS[self.precision]

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, data: Any) -> Any:
        """Names ignore letter case, a margin may be a percentage, and one allowed method needs no list."""
        if not isinstance(data, dict):
            return data
        data = {key: value.strip().lower() if isinstance(value, str) else value for key, value in data.items()}
        if isinstance(margin := data.get("memory_margin"), str) and margin.endswith("%"):
            with suppress(ValueError):  # the field then refuses it by name
                data["memory_margin"] = float(margin[:-1]) / 100
        if isinstance(allow := data.get("allow"), str):
            data["allow"] = [name.strip() for name in allow.split(",") if name.strip()]
        return data
