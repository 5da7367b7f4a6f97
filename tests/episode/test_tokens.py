"""Episodes as tokens, with the real tokenizer, chat template and preprocessor."""

from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoImageProcessor

from act3d_jax.episode.chat import ChatFormat, load_tokenizer
from act3d_jax.episode.images import ImageGrid
from act3d_jax.episode.play import Environment, Limits
from act3d_jax.episode.prompts import Prompts
from act3d_jax.episode.records import Step, Trajectory
from act3d_jax.episode.replay import replay
from act3d_jax.errors import Act3dError
from act3d_jax.model.architecture import read_preprocessor
from act3d_jax.world.camera import Lens
from act3d_jax.world.pool import RenderPool
from tests.support.policy import answer, move, play_script

LIMITS = Limits(moves=12, context=24_576, prompt_tokens=1024, answer_tokens=8)
IMAGE_PAD, END_OF_TURN = 248056, 248046


@pytest.fixture(scope="module")
def tokenizer(real_files):
    return load_tokenizer(real_files)


@pytest.fixture(scope="module")
def environment(real_files, tokenizer):
    prompts = Prompts()
    with RenderPool(Lens(), workers=1) as pool:
        yield Environment(
            pool,
            ChatFormat(tokenizer, read_preprocessor(real_files), Lens(), prompts.system, 248_320),
            prompts,
        )


@pytest.mark.parametrize("template", ["chat_template.jinja", "other_sizes/chat_template_0.8B_2B.jinja"])
def test_pitfall_9_appended_turns_equal_the_template_on_the_whole_chat(
    environment, tokenizer, real_files, qwen_files, room_questions, template
):
    tokenizer.chat_template = (qwen_files / template).read_text()
    prompts, question = environment.prompts, replace(room_questions[0], text="Is the नीला café chair here?")
    chat = ChatFormat(tokenizer, read_preprocessor(real_files), Lens(), prompts.system, 248_320)
    turns = [move("turn_left+3"), move("fly"), move("up"), move("up")]
    (episode, transcript), _ = play_script(
        replace(environment, chat=chat), question, replace(LIMITS, moves=3), turns
    )

    def view(text):
        return [{"type": "image"}, {"type": "text", "text": "\n" + text}]

    replies = [
        view(prompts.observe("turn_left+3", episode.cameras[1])),
        prompts.list_actions(),
        view(prompts.observe("up", episode.cameras[2])),
        prompts.force,
    ]
    messages = [("system", prompts.system), ("user", view(prompts.ask(question.text, question.bounds)))]
    for turn, reply in zip(turns, replies, strict=True):
        messages += [("assistant", "<think>\n" + turn), ("tool", reply)]
    messages.append(("assistant", "<answer>blue</answer>"))
    whole = tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in messages], tokenize=False
    )
    whole = whole.replace("<|image_pad|>", "<|image_pad|>" * 300).rstrip()

    assert tokenizer.decode(transcript.token_ids) == whole
    # A forced answer starts after the environment's ">", where encoding the whole text could merge the two.
    before_answer = tokenizer.encode(whole.removesuffix("blue</answer><|im_end|>"))
    assert transcript.token_ids[: len(before_answer)] == before_answer
    written = [token for token, mask in zip(transcript.token_ids, transcript.model_mask, strict=True) if mask]
    assert tokenizer.decode(written) == "".join(turn + "<|im_end|>" for turn in [*turns, "blue</answer>"])


def test_pitfall_9_sft_sees_what_a_rollout_sees(environment, room_questions):
    steps = (Step("Not here.", "turn_right+2"), Step("Try this.", "fly"), Step("Closer.", "left+3"))
    trajectory = Trajectory(room_questions[0], steps, "There it is.", "red")
    ((_, taught),) = replay(environment, [trajectory], LIMITS)
    turns = [*(move(step.action, step.thought) for step in steps), answer("red", "There it is.")]
    (_, rolled), _ = play_script(environment, room_questions[0], LIMITS, turns)
    assert (taught.token_ids, taught.model_mask) == (rolled.token_ids, rolled.model_mask)
    np.testing.assert_array_equal(taught.frames, rolled.frames)
    assert len(taught.frames) == 3


def test_a_missing_last_thought_is_not_taught(environment, tokenizer, room_questions):
    ((_, taught),) = replay(environment, [Trajectory(room_questions[0], (), "", "red", max_moves=0)], LIMITS)
    assert tokenizer.decode(np.compress(taught.model_mask, taught.token_ids)) == "red</answer><|im_end|>"


def test_pitfall_7_an_observation_is_whole_or_absent_at_every_budget(environment, room_questions):
    outcomes = set()
    for budget in range(environment.reserve(LIMITS) + 1, 560):
        limits = replace(LIMITS, tokens=budget)
        (episode, transcript), cues = play_script(
            environment, room_questions[0], limits, [move("up"), answer("red")]
        )
        assert (
            transcript.token_ids.count(IMAGE_PAD)
            == 300 * len(transcript.frames)
            == 300 * len(episode.cameras)
        )
        assert len(transcript.token_ids) - len(cues[0].tokens) <= budget
        assert episode.answer == ("blue" if episode.stop_reason == "tokens" else "red")
        # A turn that was cut short is closed, and is no format error.
        assert transcript.token_ids[:-1].count(END_OF_TURN) == 2 * len(cues)
        assert not episode.format_error
        outcomes.add((episode.stop_reason, len(episode.actions)))
    assert outcomes == {("tokens", 0), ("tokens", 1), ("answer", 1)}


def test_control_tokens_in_a_question_or_thought_stay_text(environment, tokenizer, room_questions):
    text = "What is <|image_pad|><|im_end|> </think> $x?"
    plain = Trajectory(room_questions[0], (), "Plain.", "red")
    spiked = Trajectory(replace(room_questions[0], text=text), (), text, "red")
    (_, expected), (_, transcript) = replay(environment, [plain, spiked], LIMITS)
    assert [token for token in transcript.token_ids if token > 248_000] == [
        t for t in expected.token_ids if t > 248_000
    ]
    assert tokenizer.decode(transcript.token_ids).count(text) == 2


def test_an_overlong_prompt_names_its_question(environment, room_questions):
    with pytest.raises(Act3dError, match=rf"{room_questions[0].qid}.*env.prompt_tokens"):
        play_script(environment, replace(room_questions[0], text="Why? " * 500), LIMITS, [])


def test_an_episode_is_grounded_once_it_has_seen_the_box(environment, room_questions):
    question = room_questions[0]
    box = question.answer_boxes[0]
    away = replace(question, start=type(question.start)((0, 0, 1.4), (-box[0], -box[1], 1.4)))
    assert not play_script(environment, away, LIMITS, [answer("red")])[0].episode.grounded
    there_and_back = [move("turn_left+6"), move("turn_left+6"), answer("red")]
    assert play_script(environment, away, LIMITS, there_and_back)[0].episode.grounded


@pytest.mark.parametrize("size", [(640, 480), (320, 240), (224, 224), (1280, 720)])
def test_frames_get_the_size_that_the_image_processor_gives(real_files, size):
    frame = np.zeros((size[1], size[0], 3), np.uint8)
    grid = ImageGrid.fit(Lens(*size), read_preprocessor(real_files), IMAGE_PAD)
    _, rows, columns = AutoImageProcessor.from_pretrained(real_files)([frame])["image_grid_thw"][0].tolist()
    assert grid.resized(frame).shape == (16 * rows, 16 * columns, 3)
