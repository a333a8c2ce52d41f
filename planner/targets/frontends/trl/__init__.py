"""TRL's `sft` and `dpo` scripts."""
