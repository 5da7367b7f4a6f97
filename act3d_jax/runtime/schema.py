"""Every setting, its type and its limits. The defaults are the paper's."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

PAPER_INTERACTION_WEIGHT = 0.05
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSettings(Section):
    path: str = "Qwen/Qwen3.5-9B"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: bool = True
    kernels: Literal["auto", "plain"] = "auto"
    freeze_vision: bool = False


class LoraSettings(Section):
    rank: Annotated[int, Field(ge=0, le=1024)] = 0
    alpha: PositiveFloat = 32


class DataSettings(Section):
    root: str = "data"
    sft: str = "annotations/sft_train.parquet"
    grpo: str = "annotations/rl_train.parquet"
    source: str = ""
    cache: str = "~/.cache/act3d_jax"
    cache_gb: PositiveFloat = 40


class ProceduralSettings(Section):
    rooms: NonNegativeInt = 0
    eval_rooms: PositiveInt = 250
    route: Literal["direct", "tour"] = "direct"


class EnvSettings(Section):
    width: Annotated[int, Field(ge=16, le=4096)] = 640
    height: Annotated[int, Field(ge=16, le=4096)] = 480
    max_moves: NonNegativeInt = 12
    context: Annotated[int, Field(gt=0, le=262_144)] = 24_576
    prompt_tokens: PositiveInt = 1024
    answer_tokens: PositiveInt = 32


class PromptSettings(Section):
    """Replacements for the built-in wording; None keeps it."""

    system: str | None = None
    question: str | None = None
    observation: str | None = None
    unknown_action: str | None = None
    no_action: str | None = None
    force: str | None = None


class StageSettings(Section):
    steps: NonNegativeInt | None = None
    epochs: PositiveFloat = 1
    learning_rate: PositiveFloat
    warmup_steps: NonNegativeInt = 0
    decay_steps: NonNegativeInt = 0
    beta1: Share = 0.9
    beta2: Share = 0.999
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: PositiveFloat = 1.0
    validate_every: NonNegativeInt = 0


class SftSettings(StageSettings):
    epochs: PositiveFloat = 2
    learning_rate: PositiveFloat = 1e-5
    batch: PositiveInt = 16


class GrpoSettings(StageSettings):
    steps: NonNegativeInt | None = 100
    learning_rate: PositiveFloat = 2e-6
    prompts: PositiveInt = 64
    group: Annotated[int, Field(ge=2)] = 8
    updates: PositiveInt = 4
    tokens: PositiveInt = 8192
    temperature: PositiveFloat = 0.7
    clip: Share = 0.2
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    kl_weight: NonNegativeFloat = 0.005
    validate_every: NonNegativeInt = 20


def _switch_to_weight(value: Any) -> Any:
    return {"true": PAPER_INTERACTION_WEIGHT, "false": 0.0}.get(str(value).lower(), value)


class RewardSettings(Section):
    judge: NonNegativeFloat = 0.3
    exact: NonNegativeFloat = 0.2
    interaction: Annotated[NonNegativeFloat, BeforeValidator(_switch_to_weight)] = PAPER_INTERACTION_WEIGHT
    format: NonNegativeFloat = 0.2


class JudgeSettings(Section):
    kind: Literal["rule", "endpoint"] = "endpoint"
    url: str = "http://localhost:8000/v1"
    model: str = ""
    concurrency: PositiveInt = 32
    timeout: PositiveFloat = 20


class EvalSettings(Section):
    questions: str = ""
    limit: PositiveInt | None = None
    temperature: NonNegativeFloat = 0.7


class RolloutSettings(Section):
    driver: Literal["callback", "host"] = "callback"
    slots: NonNegativeInt = 0
    poll_tokens: PositiveInt = 8
    read_tokens: PositiveInt = 512


class PackingSettings(Section):
    row_tokens: PositiveInt = 4096
    rows: PositiveInt = 1


class RenderSettings(Section):
    workers: NonNegativeInt = 0
    scene_cache_mb: PositiveInt = 2048
    frame_cache_mb: PositiveInt = 1024


class MeshSettings(Section):
    fsdp: NonNegativeInt = 0
    tensor: NonNegativeInt = 0


class CheckpointSettings(Section):
    every: PositiveInt = 500
    minutes: PositiveFloat = 20
    keep: PositiveInt = 2


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    workdir: str = "runs/default"
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    data: DataSettings = DataSettings()
    procedural: ProceduralSettings = ProceduralSettings()
    env: EnvSettings = EnvSettings()
    prompts: PromptSettings = PromptSettings()
    sft: SftSettings = SftSettings()
    grpo: GrpoSettings = GrpoSettings()
    reward: RewardSettings = RewardSettings()
    judge: JudgeSettings = JudgeSettings()
    eval: EvalSettings = EvalSettings()
    rollout: RolloutSettings = RolloutSettings()
    packing: PackingSettings = PackingSettings()
    render: RenderSettings = RenderSettings()
    mesh: MeshSettings = MeshSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @property
    def grpo_context(self) -> int:
        """The longest that a GRPO episode can get."""
        return min(self.env.context, self.env.prompt_tokens + self.grpo.tokens)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        episodes = self.grpo.prompts * self.grpo.group
        if episodes % self.grpo.updates:
            raise ValueError(
                f"grpo.updates={self.grpo.updates} does not divide the {episodes} episodes of a step "
                "(grpo.prompts x grpo.group)"
            )
        if self.env.prompt_tokens >= self.env.context:
            raise ValueError(
                f"env.context={self.env.context} leaves no room after "
                f"env.prompt_tokens={self.env.prompt_tokens}"
            )
        if not self.model.path and not self.procedural.rooms:
            raise ValueError("model.path is empty; give a Hugging Face folder or hub id")
        return self
