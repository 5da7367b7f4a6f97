"""A scripted stand-in for the model, to drive episodes by their tokens."""

from concurrent.futures import Future

from act3d_jax.episode.play import Player, Sample
from act3d_jax.episode.turns import write_call


def move(label, thought="I should look around."):
    return f"{thought}\n</think>\n\n{write_call(label)}"


def answer(text, thought="Now I can tell."):
    return f"{thought}\n</think>\n\n<answer>{text}</answer>"


def play_script(environment, question, limits, turns, forced="blue</answer>"):
    """Says each of `turns`, as far as its limit allows. Returns what was played, and every cue."""
    player, turns, cues = Player(environment.play(question, limits)), iter(turns), []
    while player.need is not None:
        if isinstance(player.need, Future):
            player.give(player.need.result())
            continue
        cues.append(cue := player.need)
        assert cue.limit >= 1
        tokens = environment.chat.encode((forced if cue.forces_answer else next(turns)) + "<|im_end|>")[
            : cue.limit
        ]
        player.give(Sample(tokens, [-1.0] * len(tokens)))
    return player.result, cues
