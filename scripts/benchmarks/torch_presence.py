"""Whether PyTorch can run where JAX does."""

from importlib.util import find_spec

TORCH_DEVICES = {"cpu": "cpu", "gpu": "cuda"}


def torch_obstacle(platform: str) -> str | None:
    """Why transformers' model cannot run on one of JAX's platforms, if it cannot."""
    if missing := [name for name in ("torch", "torchvision") if not find_spec(name)]:
        return f"{missing[0]} is not installed"
    if platform not in TORCH_DEVICES:
        return f"PyTorch cannot use a {platform.upper()}"
    if platform == "gpu":
        import torch

        if not torch.cuda.is_available():
            return f"PyTorch {torch.__version__} cannot use this GPU"
    return None
