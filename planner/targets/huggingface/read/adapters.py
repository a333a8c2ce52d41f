"""LoRA as PEFT configures it: from its own file, or from a front end's keys for the same."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from planner.files import read_document
from planner.model.graph import Model
from planner.model.modules import ALL_LINEAR, is_named_in_full, names_experts, unknown_names
from planner.targets.importing.reading import Reading, Settings, Vocabulary, flattened, names
from planner.targets.shared_rules import model_type

# PEFT 0.22's targets where a config names none.
_USUAL_TARGETS = {
    **dict.fromkeys(names("llama mistral mixtral gemma gemma2 gemma3_text qwen2 qwen3 opt"), ("q_proj", "v_proj")),
    **dict.fromkeys(names("bloom falcon gpt_neox"), ("query_key_value",)),
    **dict.fromkeys(names("bert roberta xlm-roberta"), ("query", "value")),
    "gpt2": ("c_attn",),
    "mpt": ("Wqkv",),
    "phi": ("q_proj", "v_proj", "fc1", "fc2"),
}
_KNOWN = Vocabulary(
    harmless=names("""
        task_type lora_alpha base_model_name_or_path revision inference_mode init_lora_weights use_rslora peft_version
        fan_in_fan_out megatron_core qalora_group_size layers_pattern auto_mapping.base_model_class
        auto_mapping.parent_library auto_mapping.unsloth_fixed ensure_weight_tying
    """),
    priced_at={"peft_type": ("lora",), "bias": ("none",)},
    keys={},
)


def read_peft_config(path: Path, reading: Reading) -> None:
    document = read_document(path)
    config = Settings(
        flattened({key: value for key, value in document.items() if key != "alpha_pattern"}, lists=True), str(path)
    )
    read_lora(config, reading, rank=("r", 8), targets="target_modules", trained="modules_to_save", dora="use_dora")
    reading.job["frozen"] = config.words("exclude_modules")
    reading.with_model.append(partial(settle_names, reading, "frozen", "exclude_modules"))
    reading.model_name = reading.model_name or config.values.get("base_model_name_or_path")
    reading.doubts += config.doubts(_KNOWN, lists_all=True)


def read_lora(
    config: Settings,
    reading: Reading,
    *,
    rank: tuple[str, int],
    targets: str,
    trained: str,
    dora: str,
    dropout: float = 0,
    all_linear: bool = False,
) -> None:
    """The keywords name the config's keys, and `rank` also its default. `all_linear` adds those to the targets."""
    named = [ALL_LINEAR] * all_linear + config.words(targets)
    reading.job |= {
        "adapter": "lora",
        "adapter_rank": config.count(*rank),
        "adapter_dropout": config.number("lora_dropout", dropout),
        "adapter_targets": named,
        "trained": config.words(trained),
        "dora": config.flag(dora),
    }
    reading.with_model.append(partial(_settle_targets, reading, config.spelt(targets)))
    reading.with_model.append(partial(settle_names, reading, "trained", config.spelt(trained)))


def settle_names(reading: Reading, key: str, setting: str, model: Model) -> None:
    """Doubts the names in this list of the job that call no known module, and prices the others."""
    if unknown := unknown_names(model, reading.job[key]):
        reading.doubt(setting, f"has {unknown[0]:.60}, which is no module that planner knows", key)
        reading.job[key] = [name for name in reading.job[key] if name not in unknown]


def _settle_targets(reading: Reading, setting: str, model: Model) -> None:
    """Fills in PEFT's own choice of targets, and doubts those that would reach the stacked experts."""
    named = reading.job["adapter_targets"] or _USUAL_TARGETS.get(model_type(model), ())
    if not named:
        reading.doubt(setting, "is not given, and is priced as all linear layers", "adapter_targets")
    priced = [name for name in named if not names_experts(model, name)]
    # LLaMA-Factory 0.9.5 takes a PEFT from before it adapted them.
    reaches_experts = len(priced) < len(named) or (model.experts and ALL_LINEAR in named)
    if reaches_experts and reading.job.get("target") != "llamafactory":
        reading.doubt(setting, "also puts adapters on the routed experts, which are not priced", "adapter_targets")
    unknown = unknown_names(model, priced)
    if unknown and (unknown == priced or not is_named_in_full(model)):
        reading.doubt(setting, f"has {unknown[0]:.60}, which is no module that planner knows", "adapter_targets")
    priced = [name for name in priced if name not in unknown]
    is_all = priced == [ALL_LINEAR]
    reading.job["adapter_targets"] = [] if is_all else priced


def read_quantised(reading: Reading, bits: int, *, is_nested: bool = True) -> None:
    """A base in four or eight bits. `is_nested` is whether the scales of the first are quantised too."""
    if bits == 8:
        reading.job["frozen_dtype"] = "int8"
    else:
        reading.job |= {"adapter": "qlora"} | ({} if is_nested else {"frozen_dtype": "nf4-single"})
