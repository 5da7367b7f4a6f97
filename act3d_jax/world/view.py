"""What a camera sees. Kept apart from the renderer so that its users need not load OpenGL."""

from typing import NamedTuple

import numpy as np


class View(NamedTuple):
    frame: np.ndarray  # uint8[height, width, 3]
    depth: np.ndarray | None  # float32[height, width]: metres along the view axis, infinite on a miss
