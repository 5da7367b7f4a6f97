"""The parts of `scripts/accelerator_check.sh`."""
