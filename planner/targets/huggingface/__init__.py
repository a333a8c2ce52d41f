"""Hugging Face Trainer, which the Accelerate and DeepSpeed targets share."""
