"""Train a vision-language model to answer questions about a 3D room by moving a camera through it."""
