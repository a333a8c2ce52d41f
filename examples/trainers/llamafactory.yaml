# LoRA in LLaMA-Factory, for `planner estimate --from`.
model_name_or_path: Qwen/Qwen3-8B
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
dataset: alpaca_en_demo
template: qwen3
cutoff_len: 4096
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
bf16: true
output_dir: outputs
