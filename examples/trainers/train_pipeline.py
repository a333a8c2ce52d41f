"""A training script for a deepspeed export with pp above 1: a Llama-like model as a list of layers, on random tokens.

It reads the config that MODEL names in the environment, and starts from random weights. It has no tensor parallelism.
"""

import itertools
import os

import planned  # the export's own module: launch.sh puts it on the path
import torch
from deepspeed.pipe import LayerSpec
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

config = AutoConfig.from_pretrained(os.environ["MODEL"], attn_implementation="sdpa")


class Block(torch.nn.Module):
    """Stages hand on only the hidden states, so each block works out its own positions."""

    def __init__(self, index):
        super().__init__()
        self.layer, self.rope = LlamaDecoderLayer(config, index), LlamaRotaryEmbedding(config)

    def forward(self, hidden):
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        return self.layer(hidden, position_embeddings=self.rope(hidden, positions))


def loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


engine = planned.engine(
    inputs=[LayerSpec(torch.nn.Embedding, config.vocab_size, config.hidden_size)],
    blocks=[LayerSpec(Block, index) for index in range(config.num_hidden_layers)],
    heads=[
        LayerSpec(LlamaRMSNorm, config.hidden_size),
        LayerSpec(torch.nn.Linear, config.hidden_size, config.vocab_size, bias=False),
    ],
    loss_fn=loss,
)
shape = (engine.train_micro_batch_size_per_gpu(), planned.SEQ_LEN + 1)
tokens = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
batches = itertools.repeat((tokens[:, :-1], tokens[:, 1:]))
losses = [engine.train_batch(batches).item() for _ in range(int(os.environ["TRAIN_STEPS"]))]
print("losses:", losses)
