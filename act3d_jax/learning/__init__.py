"""The training loop and its SFT and GRPO objectives."""
