"""Decides which models share the device, from the order in which they have run.

Note [Turns]
A turn is all that one model does before another runs. The model whose turn it is has the device alone, since an idle
model's blocks can be dropped at no cost. Models share it only where they would otherwise evict each other at every
step: if they take short turns in a circle, if one is a ControlNet of the other, or if one is being trained.
"""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

# Guidance calls a denoiser up to three times for one step. A model that goes on for longer is running by itself.
_LONGEST_SHORT_TURN = 3
REMEMBERED_TURNS = 16


class Turn(NamedTuple):
    model: int
    steps: int  # These are the calls of its forward. Another way in, such as a VAE's `decode`, makes none.


class Situation(NamedTuple):
    """What is known when a model starts a step. Models are given by their numbers."""

    turns: Sequence[Turn]  # The last one is that of the model that starts.
    present: Mapping[int, int]  # These models have the device so far, each with how often it runs beside the others.
    helpers: Mapping[int, Sequence[int]]  # Each ControlNet has the denoisers that it may serve.
    trained: Set[int]  # These had a backward pass after their latest step.
    awaited: Set[int]  # A backward pass still needs these.


def company_for(situation: Situation) -> dict[int, int]:
    """Return the models that have the device for this step, each with how often it runs beside the others."""
    turns, present, helpers, trained, awaited = situation
    model, steps = turns[-1]
    if steps > _LONGEST_SHORT_TURN:
        return {member: present.get(member, 1) for member in (*awaited, model)}
    if model in present:
        if len(turns) < REMEMBERED_TURNS:
            return dict(present)
        recent = {turn.model for turn in turns} | awaited
        return {member: uses for member, uses in present.items() if member in recent}
    company = {model: 1} | {turn.model: max(1, turn.steps) for turn in _circle(situation)}
    if denoisers := helpers.get(model):
        latest = (turn.model for turn in reversed(turns[-2:]) if turn.model in denoisers)
        company.setdefault(next(latest, denoisers[0]), 1)
    # A backward pass uses each block again, so these come first.
    most = max(company.values())
    return company | dict.fromkeys(trained | awaited, 2 * most)


def _circle(situation: Situation) -> Sequence[Turn]:
    """Return the turns since the starting model's previous one, if they alternate at every step."""
    *earlier, (model, steps) = situation.turns
    starts = [position for position, turn in enumerate(earlier) if turn.model == model]
    circle = earlier[starts[-1] :] if starts else []
    if any(turn.steps > _LONGEST_SHORT_TURN for turn in circle):
        return []
    if situation.trained or (steps and all(turn.steps for turn in circle)):
        return circle
    # A VAE that encodes, waits for a few steps and decodes needs the device alone. One that shows a preview of every
    # step does not, and differs in that it goes back and forth with the denoiser, and with nothing else, repeatedly.
    is_pair = len({turn.model for turn in circle} - situation.helpers.keys()) == 2
    twice = situation.turns[-2 * len(circle) :]
    is_repeated = [turn.model for turn in twice] == [turn.model for turn in twice[: len(circle)]] * 2
    is_short = all(turn.steps <= _LONGEST_SHORT_TURN for turn in twice)
    return circle if is_pair and is_repeated and is_short else []
