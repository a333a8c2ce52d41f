"""The calls into torchtitan that differ between its releases, for the one that is installed."""

from contextlib import nullcontext
from importlib.metadata import version

import torch

IS_0_3 = version("torchtitan").startswith("0.3.")
if IS_0_3:
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims, utils
    from torchtitan.distributed import parallel_dims as meshes
    from torchtitan.models.common.attention import FlexAttention
else:
    from torchtitan.config import ConfigLoader
    from torchtitan.distributed import parallelism_context as meshes
    from torchtitan.models.common.attention import FlexInnerAttention as FlexAttention

__all__ = ["FlexAttention", "meshes"]
AXES = {"tp": "tp", "cp": "cp", "pp": "pp", "copies": "dp_replicate", "ep": "ep"}
AXES |= {"dp": "batch", "shards": "fsdp"} if IS_0_3 else {"dp": "dp"}
# The names that its own reader of gpt-oss's weights lacks.
GPT_OSS_0_3 = {"gate_up_proj": "mlp1_weight_EGD", "gate_up_proj_bias": "mlp1_bias_EG"}
GPT_OSS_0_3 |= {"down_proj": "mlp2_weight_EDF", "down_proj_bias": "mlp2_bias_ED"}


def load_config(case):
    assert case.arguments[:2] == ["-m", "torchtitan.train"]
    return ConfigManager().parse_args(case.arguments[2:]) if IS_0_3 else ConfigLoader().load(case.arguments[2:])


def global_batch_of(config):
    training = config.training
    return training.global_batch_size if IS_0_3 else training.num_tokens_per_train_step / training.max_context_length


def build_meshes(config, devices):
    if IS_0_3:
        utils.set_spmd_backend(config.parallelism.spmd_backend)
        made = ParallelDims.from_config(config.parallelism, devices)
    else:
        topology = meshes.DistributedTopology(devices)
        made = meshes.ParallelismContext.from_config(config.parallelism, topology, dump_folder="")
    made.build_mesh()
    return made


def build_model(config, made=None):
    if IS_0_3:
        config.model_spec.model.update_from_config(config=config)
        return config.model_spec.model.build()
    with made.activate_spmd() if made else nullcontext():
        return config.model.build()


def parallelize(model, config, made):
    """Splits and shards the model. In a pipeline, returns the schedule and this rank's parts."""
    keys = {"training": config.training, "parallelism": config.parallelism, "dump_folder": ""}
    staged = {"device": torch.device("cpu"), "loss_fn": None}
    if IS_0_3:
        spec = config.model_spec
        keys |= {"parallel_dims": made, "compile_config": config.compile, "ac_config": config.activation_checkpoint}
        staged |= {"model_config": spec.model, "parallelize_fn": spec.parallelize_fn}
        return spec.pipelining_fn(model, **keys, **staged)[:2] if made.pp > 1 else spec.parallelize_fn(model, **keys)
    keys |= {"parallelism_context": made, "activation_remat": config.activation_remat}
    keys |= {"local_compile_regions": config.model.local_compile_regions}
    return model.pipeline(**keys, **staged, model_config=config.model)[:2] if made.pp > 1 else model.parallelize(**keys)


def logits_of(config, weights, tokens):
    """Of the unsplit model, with weights under transformers' names."""
    model = build_model(config)
    model.init_weights()
    adapter = config.model_spec.state_dict_adapter if IS_0_3 else model.state_dict_adapter_cls
    converted = adapter(config.model_spec.model if IS_0_3 else config.model, None).from_hf(weights)
    for name, weight in weights.items() if IS_0_3 and "gpt_oss" in type(model).__module__ else ():
        if ours := GPT_OSS_0_3.get(name.partition(".experts.")[2]):
            layer = f"layers.{name.split('.')[2]}.moe.routed_experts.inner_experts"
            converted.pop(f"{layer}.{ours.rpartition('_')[0]}", None)
            converted[f"{layer}.{ours}"] = weight.mT if weight.dim() == 3 else weight
    absent, unknown = model.load_state_dict(converted, strict=False)
    assert not unknown and all("expert_bias" in name for name in absent), (absent, unknown)
    model.eval()
    positions = torch.arange(tokens.shape[1])
    if IS_0_3:
        return model(tokens, positions=positions[None], attention_masks=model.get_attention_masks(positions[None]))
    masks = model._get_attention_metadata(positions)
    return model(tokens[0], positions=positions, attention_metadata=masks)[None]


def optimizers_of(trainer):
    return trainer.optimizers if IS_0_3 else trainer.engine.optim.optimizers


def steps_of(trainer):
    """Loads the first weights, and returns a function that takes one step."""
    if not IS_0_3:
        trainer.engine.load_checkpoint()
        batches = trainer.microbatch_generator(trainer.dataloader)
        return lambda: trainer.train_step(batches)
    trainer.checkpointer.load(step=-1)
    batches = trainer.batch_generator(trainer.dataloader)

    def take_step():
        trainer.step += 1
        trainer.train_step(batches)

    return take_step
