"""How a rendered frame becomes a grid of image tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from act3d_jax.world.camera import Lens


@dataclass(frozen=True)
class ImageGrid:
    token_id: int
    rows: int
    columns: int
    cell: int  # Pixels along a token's side.

    @classmethod
    def fit(cls, lens: Lens, preprocessor: dict[str, Any], token_id: int) -> ImageGrid:
        """The size that Qwen's image processor would choose. Its `*_edge` limits are areas."""
        cell = preprocessor["patch_size"] * preprocessor["merge_size"]
        smallest = preprocessor.get("min_pixels") or preprocessor["size"]["shortest_edge"]
        largest = preprocessor.get("max_pixels") or preprocessor["size"]["longest_edge"]
        sides, area = (lens.height, lens.width), lens.height * lens.width
        rows, columns = (round(side / cell) for side in sides)
        if rows * columns * cell**2 > largest:
            rows, columns = (max(1, math.floor(side / math.sqrt(area / largest) / cell)) for side in sides)
        elif rows * columns * cell**2 < smallest:
            rows, columns = (math.ceil(side * math.sqrt(smallest / area) / cell) for side in sides)
        return cls(token_id, rows, columns, cell)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return self.rows * self.cell, self.columns * self.cell, 3

    def resized(self, frame: np.ndarray) -> np.ndarray:
        if frame.shape == self.frame_shape:
            return frame
        height, width, _ = self.frame_shape
        return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))
