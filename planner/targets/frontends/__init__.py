"""TRL, Axolotl and LLaMA-Factory: config formats over Hugging Face Trainer, on Accelerate or DeepSpeed."""
