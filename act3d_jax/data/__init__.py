"""Readers of question and trajectory files, the TFDS builder and Grain pipelines."""
