"""A training script for an accelerate or deepspeed export. It repeats one batch of random tokens, so it needs no data.

Name it as TRAIN_SCRIPT in the export's settings.sh to see that a plan launches and fits; then bring your own data set.
"""

import os

import planned  # the export's own module: launch.sh puts it on the path
import torch
import transformers

vocabulary = transformers.AutoConfig.from_pretrained(os.environ["MODEL"]).get_text_config().vocab_size
tokens = torch.randint(vocabulary, (planned.GLOBAL_BATCH, planned.SEQ_LEN), generator=torch.Generator().manual_seed(0))
positions = torch.arange(planned.SEQ_LEN)
dataset = [{"input_ids": row, "labels": row, "position_ids": positions} for row in tokens]
dataset *= int(os.environ["TRAIN_STEPS"])

arguments = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": not torch.cuda.is_available()}
trainer = planned.trainer(train_dataset=dataset, arguments=arguments | {"train_sampling_strategy": "sequential"})
trainer.train()
trainer.save_state()
