"""The jitted episode loop, its bridge to the host, and evaluation."""
