"""The dimensions of a workload."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Size:
    """Width and depth of the model, whose other dimensions follow, and the lengths of the script."""

    width: int
    layers: int
    vocabulary: int
    frame_width: int
    frame_height: int
    triangles: int
    prompt_text: int
    observation_text: int
    most_moves: int
    thought_range: tuple[int, int]


SIZES = {
    # With 7,680 rows the output head holds an eighth of the language model's matmul weights, as in the 9B.
    "paper": Size(
        width=512,
        layers=8,
        vocabulary=7680,
        frame_width=640,
        frame_height=480,
        triangles=100_000,
        prompt_text=350,
        observation_text=60,
        most_moves=12,
        thought_range=(30, 300),
    ),
    "tiny": Size(
        width=64,
        layers=4,
        vocabulary=256,
        frame_width=96,
        frame_height=64,
        triangles=1000,
        prompt_text=20,
        observation_text=8,
        most_moves=3,
        thought_range=(2, 9),
    ),
}
# Every episode fits the default row, so only one length of row is compiled.
SIZES["short"] = replace(SIZES["paper"], most_moves=5, thought_range=(30, 200))
