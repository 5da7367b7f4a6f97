"""Qwen3.5 in Flax NNX, its sharding, and Hugging Face import and export."""
