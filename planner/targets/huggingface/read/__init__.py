"""Jobs of Hugging Face Trainer, and the parts of them that the front ends share."""
