"""The config, the device mesh and the run's folder."""
