"""The Flappy Bird environment, and the other code that is not a learning algorithm.

Play it with `python game.py`. It implements one set of rules twice: as a readable reference engine,
and as a JAX environment, which simulates thousands of birds in parallel.

    1. Worlds             constants and physics
    2. Courses            level generation from a seed
    3. Reference engine   the rules, with one object per bird and pipe
    4. JAX environment    the same rules as `reset` and `step`, for training
    5. Rollouts           a policy on many levels, and many policies at once
    6. Evaluation         the held-out test set

The trainers also call `compile_function` (`jax.jit`) and `compile_for_population` (a compiled
`jax.vmap`). You can skip their code, and the rest:

    7. Compilation    8. Perfect play    9. Rendering    10. Charts and diagrams
    11. Windows and GIFs    12. Commands and files    13. Interactive play

This module is independent of the network type. It runs a *policy*: a function from parameters (any
arrays) and one `Observation` to one number, the *logit*. The bird flaps if the logit is above 0.
An *episode* is one bird's run on one level, until it dies or reaches a frame limit.
"""

import argparse
import contextlib
import csv
import gc
import html
import importlib.util
import io
import itertools
import json
import math
import os
import random
import shlex
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

with contextlib.redirect_stdout(None):  # its import banner would corrupt JSON on stdout
    import pygame

    pygame.get_sdl_version()  # with lazy imports, it is the first use that runs the import
if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# Type aliases for annotations, which document the code and do not affect its behavior.
# `def f[T](...)` declares a type parameter: any type, but the same one throughout the signature.
# `[N: (int, Array)]` restricts it to an int, for one bird, or an array, for many.
type Array = jax.Array | np.ndarray
type Numeric = Array | float

# ── 1. Worlds ─────────────────────────────────────────────────────────────────────────────────────
#
# A world defines the screen, the bird and the physics. Sizes are in pixels and y increases
# downward. The bird's x is constant and the pipes move left. Only its y is fractional, so y is an
# integer in tenths of a pixel: integers have no rounding error, so all engines agree exactly.
# The JAX environment (section 4) calls these functions with arrays, so they use `&` and `where`
# instead of `and` and `if`. "The article" is the NEATBird article, which the README cites.

TENTHS = 10
PIPE_SPEED = 5  # pixels per frame
GRAVITY = 15  # this and the next three are integers, in tenths, for `compute_arc_displacement`
LIFT = 105
TERMINAL_SPEED = 160
EXTRA_RISE = 20
MAX_FALL_FRAMES = 200  # far more than a falling bird takes to leave the bounds


@dataclass(frozen=True)
class World:
    name: str
    width: int
    height: int
    ground: int  # the y at which the ground is drawn
    fps: int
    bird_x: int  # with start_y, the top-left corner of the bird's bounding box
    start_y: int
    bird_width: int  # with bird_height, the size of that box
    bird_height: int
    ceiling: int  # the bird is in bounds while ceiling <= y < floor
    floor: int
    pipe_width: int
    first_pipe: int  # the left edge of pipe 0 before the first frame
    pipe_spacing: int
    score_line: int  # a pipe scores when its left edge first becomes less than this x
    # displacement(t, flapped) is the change in y, in tenths, on the t-th frame after a flap.
    # While `flapped` is False, t counts from the start of the episode.
    displacement: Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        """Only the current pipe can score, so it must cross the line while beside the bird."""
        if not -self.pipe_width <= self.score_line - self.bird_x <= self.bird_width:
            raise ValueError(f"score_line is {self.score_line}; expected one beside the bird")

    def is_beside_pipe[N: (int, Array)](self, left: N) -> N:
        """Whether a pipe with left edge `left` overlaps the bird horizontally."""
        has_reached_bird = left < self.bird_x + self.bird_width
        is_not_past_bird = left + self.pipe_width > self.bird_x
        return has_reached_bird & is_not_past_bird

    def is_inside_gap[N: (int, Array)](self, y: N, top: N, gap: N) -> N:
        """Whether a bird at `y` (tenths) is entirely between `top` and `top + gap` (pixels)."""
        min_y = top * TENTHS
        max_y = (top + gap - self.bird_height) * TENTHS
        return (min_y <= y) & (y <= max_y)

    def has_crossed_score_line[N: (int, Array)](self, left: N) -> N:
        """Whether a pipe with left edge `left` crossed `score_line` on this frame."""
        return (left < self.score_line) & (self.score_line <= left + PIPE_SPEED)

    def is_in_bounds[N: (int, Array)](self, y: N) -> N:
        return (self.ceiling * TENTHS <= y) & (y < self.floor * TENTHS)

    def count_frames_to_pass(self, pipe_count: int = 1) -> int:
        """Return the frame count until the first `pipe_count` pipes are all behind the bird."""
        left = self.first_pipe + (pipe_count - 1) * self.pipe_spacing
        right = left + self.pipe_width
        return (right - self.bird_x) // PIPE_SPEED + 1

    def compute_displacements(self, flapped: bool) -> np.ndarray:
        """Return the displacement, in tenths, on each frame after a flap or after the start.

        >>> NEATBIRD.compute_displacements(flapped=False)[:5].tolist()
        [15, 60, 135, 160, 160]
        """
        with jax.ensure_compile_time_eval():  # concrete values, even while JAX traces (section 4)
            return np.array([self.displacement(t, flapped) for t in range(1, MAX_FALL_FRAMES)])

    def compute_y_resolution(self, flapped: bool) -> int:
        """Return the greatest common divisor of one pixel and all displacements, in tenths.

        The bird moves by half pixels until its first flap, and by full pixels afterward. Perfect
        play and neatbird.py's segments use this to determine the reachable values of y.

        >>> [NEATBIRD.compute_y_resolution(flapped) for flapped in (False, True)]
        [5, 10]
        """
        return math.gcd(TENTHS, *self.compute_displacements(flapped))


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true if condition else if_false`, for a bool or for each element of an array."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return jnp.where(condition, if_true, if_false)  # JAX's np.where


def compute_arc_displacement[N: (int, Array)](t: N, flapped: N) -> N:
    """A flap causes a fixed jump of 96 px, after which the bird falls at 16 px per frame.

    This is the article's rule, and is not physical: the per-frame displacement grows as t * t.

    >>> [compute_arc_displacement(t, flapped=True) // TENTHS for t in range(1, 11)]
    [-11, -17, -20, -20, -17, -11, 0, 12, 16, 16]
    """
    lift = where(flapped, LIFT, 0)
    displacement = GRAVITY * t * t - lift * t
    displacement = where(displacement > TERMINAL_SPEED, TERMINAL_SPEED, displacement)
    is_rising = displacement < 0
    return where(is_rising, displacement - EXTRA_RISE, displacement)


def compute_gravity_displacement[N: (int, Array)](
    t: N, flapped: N, gravity: int = 7, lift: int = 90
) -> N:
    """A flap sets the speed to -9 px per frame, and gravity adds 0.7 on every frame."""
    initial_speed = where(flapped, -lift, 0)
    return initial_speed + gravity * t


NEATBIRD = World(
    name="neatbird",
    width=600,
    height=800,
    ground=730,
    fps=30,
    bird_x=230,
    start_y=350,
    bird_width=68,
    bird_height=48,
    ceiling=-50,
    floor=692,
    pipe_width=104,
    first_pipe=700,
    pipe_spacing=375,
    score_line=230,
    displacement=compute_arc_displacement,
)
GA_WORLD = World(
    name="gravity",
    width=900,
    height=600,
    ground=512,
    fps=60,
    bird_x=50,
    start_y=256,
    bird_width=34,
    bird_height=24,
    ceiling=0,
    floor=488,
    pipe_width=70,
    first_pipe=900,
    pipe_spacing=305,
    score_line=-20,  # a pipe scores when its right edge has passed the bird
    displacement=compute_gravity_displacement,
)


class CurrentPipe(NamedTuple):
    index: Any  # 0-based
    left: int


def get_current_pipe(world: World, frame: int) -> CurrentPipe:
    """Return the first pipe that is not entirely behind the bird at the start of `frame`.

    >>> get_current_pipe(NEATBIRD, 115)
    CurrentPipe(index=0, left=130)
    >>> get_current_pipe(NEATBIRD, 116)
    CurrentPipe(index=1, left=500)
    """
    first_left = world.first_pipe - PIPE_SPEED * (frame - 1)
    first_right = first_left + world.pipe_width
    distance_behind = world.bird_x - first_right  # from pipe 0 to the bird
    index = max(0, math.ceil(distance_behind / world.pipe_spacing))
    return CurrentPipe(index, first_left + index * world.pipe_spacing)


def count_observable_pipes(world: World, max_frames: int) -> int:
    """The last `step` returns an observation of frame `max_frames` + 1, which has two pipes."""
    return get_current_pipe(world, max_frames + 1).index + 2


# ── 2. Courses ────────────────────────────────────────────────────────────────────────────────────
#
# A course is a world plus a generator that yields an infinite sequence of gaps, each a top and a
# size in integer pixels. A level is the sequence for one seed. To add a course, write a generator
# and list it in COURSES; every command then accepts it.

type Gaps = Iterator[tuple[int, int]]  # (top, gap)

TOP_MARGIN = 50  # the minimum distance from the top of the screen to a gap
GAP_BAND_HEIGHT = 630  # alternating gaps lie in a band of this height, below the margin
MIN_GAP = 130
MAX_GAP = 260
BASE_GAP = 120  # the minimum size of a repaired gap, before widening
GAP_WIDENING = 0.15  # added to it per pixel between the gap's center and the previous center


def generate_uniform_gaps(rng: random.Random, gap: int = 200, max_top: int = 449) -> Gaps:
    """Yield gaps of size `gap` with uniformly random tops."""
    while True:
        yield rng.randint(TOP_MARGIN, max_top), gap


def sample_gap_top(rng: random.Random, pipe_index: int, gap: int) -> int:
    """Return a top that is high on the screen if `pipe_index` is even, and low if it is odd."""
    if pipe_index % 2 == 0:
        band_fraction = rng.uniform(0.0, 0.35)
    else:
        band_fraction = rng.uniform(0.65, 1.0)
    return TOP_MARGIN + round(band_fraction * (GAP_BAND_HEIGHT - gap))


def compute_minimum_gap(center: float, previous_center: float | None, lower_bound: int) -> float:
    """The minimum gap size increases with the distance from `previous_center` to `center`."""
    if previous_center is None:
        return lower_bound
    height_change = abs(center - previous_center)
    return max(lower_bound, BASE_GAP + GAP_WIDENING * height_change)


def generate_alternating_gaps(
    rng: random.Random, lower_bound: int = 0, repair: bool = True
) -> Gaps:
    """Yield gaps of 130 to 260 px, alternately high and low. `repair` widens undersized ones."""
    previous_center = None
    for pipe_index in itertools.count():
        gap = rng.randrange(MIN_GAP, MAX_GAP + 1)
        top = sample_gap_top(rng, pipe_index, gap)
        required_gap = compute_minimum_gap(top + gap / 2, previous_center, lower_bound)
        if repair and gap < required_gap:
            gap = min(MAX_GAP, math.ceil(required_gap))
            top = sample_gap_top(rng, pipe_index, gap)  # this moves the center, so check again
            required_gap = compute_minimum_gap(top + gap / 2, previous_center, lower_bound)
            if gap < required_gap:
                gap = MAX_GAP
                top = sample_gap_top(rng, pipe_index, gap)
        previous_center = top + gap / 2
        yield top, gap


class Course(NamedTuple):
    name: str
    world: World
    generator: Callable[[random.Random], Gaps]

    def generate_level(self, seed: int) -> Gaps:
        """Return the infinite level for `seed`.

        >>> next(COURSES["article"].generate_level(0))
        (157, 228)
        """
        return self.generator(random.Random(int(seed)))


# `partial(function, name=value)` is `function` with that argument bound.
COURSES = {
    "article": Course("article", NEATBIRD, generate_alternating_gaps),  # see the README
    # Every level of "fair" can be completed.
    "fair": Course("fair", NEATBIRD, partial(generate_alternating_gaps, lower_bound=148)),
    "raw": Course("raw", NEATBIRD, partial(generate_alternating_gaps, repair=False)),
    "classic": Course("classic", NEATBIRD, generate_uniform_gaps),
    "gravity": Course("gravity", GA_WORLD, partial(generate_uniform_gaps, gap=160, max_top=302)),
}


def find_course(course: Course | str) -> Course:
    """Look up `course` if it is a name."""
    if isinstance(course, str):
        return COURSES[parse_choice(course, COURSES, "course")]
    return course


# ── 3. The reference engine ───────────────────────────────────────────────────────────────────────
#
# `Game.step` defines the rules, in order: move, observe, act, move pipes, collide, score, check
# bounds. Interactive play and all rendering use this engine. A rule change must be made in three
# functions: `Game.step`, `step` (section 4), used in training, and `search_perfect_play` (8).
# `python -m pytest -k rules` tests that the three agree.


class Observation(NamedTuple):
    """The state visible to a policy, in pixels. Each policy computes its own inputs from it."""

    y: Numeric  # the top of the bird's bounding box
    speed: Numeric  # the latest displacement; negative when rising
    top: Numeric  # with `gap`, the gap of the current pipe: the first one not yet passed
    gap: Numeric
    distance: Numeric  # from the bird's left edge to that pipe's left edge
    next_top: Numeric  # with `next_gap`, the gap of the following pipe
    next_gap: Numeric


type Controller = Callable[[Observation], Any]  # returns the action: True, or above 0, to flap


@dataclass
class Pipe:
    left: int
    top: int
    gap: int


@dataclass
class Bird:
    controller: Controller
    y: int  # in tenths
    t: int = 0  # frames since the last flap, or since the start
    flapped: bool = False  # True from the first flap onward
    score: int = 0
    death_frame: int | None = None
    observation: Observation = Observation(0, 0, 0, 0, 0, 0, 0)  # the latest one


def has_box_collision(world: World, bird: Bird, pipe: Pipe) -> bool:
    if not world.is_beside_pipe(pipe.left):
        return False
    return not world.is_inside_gap(bird.y, pipe.top, pipe.gap)


class Game:
    """One level, with one bird per controller. Birds do not collide with each other."""

    def __init__(
        self,
        course: Course | str,
        seed: int,
        controllers: Iterable[Controller],
        collide: Callable = has_box_collision,
    ) -> None:
        self.course = find_course(course)
        self.world = self.course.world
        self.seed = seed
        self.collide = collide
        self.frame = 0
        self.birds = [Bird(controller, self.world.start_y * TENTHS) for controller in controllers]
        self.level = self.course.generate_level(seed)
        self.pipes = [Pipe(self.world.first_pipe, *next(self.level))]  # with its top and gap
        self.recycle_pipes()

    def recycle_pipes(self) -> None:
        """Remove the pipe that has left the screen, and keep two beyond the right edge."""
        if self.pipes[0].left + self.world.pipe_width < 0:
            self.pipes.pop(0)
        while self.pipes[-1].left < self.world.width + self.world.pipe_spacing:
            left = self.pipes[-1].left + self.world.pipe_spacing
            self.pipes.append(Pipe(left, *next(self.level)))

    def get_alive_birds(self) -> list[Bird]:
        return [bird for bird in self.birds if bird.death_frame is None]

    def is_running(self, max_frames: int) -> bool:
        return self.frame < max_frames and any(self.get_alive_birds())

    def run_until_frame(self, last_frame: int) -> None:
        while self.is_running(last_frame):
            self.step()

    def step(self) -> None:
        world = self.world
        birds = self.get_alive_birds()
        pipes_ahead = [pipe for pipe in self.pipes if pipe.left + world.pipe_width >= world.bird_x]
        current_pipe, next_pipe = pipes_ahead[:2]
        self.frame += 1
        for bird in birds:
            self.step_bird(bird, current_pipe, next_pipe)
        for pipe in self.pipes:
            pipe.left -= PIPE_SPEED
        for bird in birds:
            collided = self.collide(world, bird, current_pipe)
            if world.has_crossed_score_line(current_pipe.left) and not collided:
                bird.score += 1
            if collided or not world.is_in_bounds(bird.y):
                bird.death_frame = self.frame
        self.recycle_pipes()

    def step_bird(self, bird: Bird, pipe: Pipe, next_pipe: Pipe) -> None:
        bird.t += 1
        displacement = self.world.displacement(bird.t, bird.flapped)
        bird.y += displacement
        bird.observation = Observation(
            y=bird.y / TENTHS,
            speed=displacement / TENTHS,
            top=pipe.top,
            gap=pipe.gap,
            distance=pipe.left - self.world.bird_x,
            next_top=next_pipe.top,
            next_gap=next_pipe.gap,
        )
        if bird.controller(bird.observation) > 0:
            bird.t = 0
            bird.flapped = True


# ── 4. The JAX environment ────────────────────────────────────────────────────────────────────────
#
# Training takes billions of frames, too many for Python loops. JAX is NumPy (`jnp`) plus a
# compiler: `jax.jit` *traces* a function, running it once on placeholder arrays to record every
# operation, and compiles the trace to machine code that it reuses for arrays of the same shapes.
# A traced function cannot modify an array in place, or use one in a Python `if` or `while`. So
# `step` returns a new state, and selects values with `jnp.where`.
#
# An *environment* is one bird on one level, behind the interface that reinforcement learning
# libraries use: `reset` starts an episode, and `step` applies one action and returns its *reward*.
# Unlike in gymnax, `step` never resets. Its `done` is Gymnasium's `terminated or truncated`.
#
# JAX accepts a *pytree*, such as a tuple or a registered dataclass of arrays, wherever it accepts
# an array. `jax.tree.map(f, tree)` applies `f` to each array, and returns the same kind of tree.
# Given several trees, it passes `f` the corresponding array of each.
# `state._replace(y=...)` returns a copy of a NamedTuple with that field changed.
# Comments give array shapes in brackets, such as [levels, pipes].


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Level:
    """One level. For many levels, both arrays have a leading axis: [levels, pipes]."""

    top: Array  # [pipes], in pixels
    gap: Array  # [pipes]
    world: World = jax.tree.static()  # *static*: a constant of the compiled code
    max_frames: int = jax.tree.static()


class PipeState(NamedTuple):
    index: Any  # of the current pipe: the first that is not entirely behind the bird
    left: Any  # its left edge
    top: Array  # these four are those of an Observation
    gap: Array
    next_top: Array
    next_gap: Array


class EnvState(NamedTuple):
    """The state after `frame` frames. Once `done`, only `pipes` changes: they keep moving, so that
    environments can share their position (see `reset_envs`)."""

    y: Array  # y, t, flapped and score are those of a Bird
    t: Array
    flapped: Any
    score: Array
    frame: Array  # for a dead bird, its death frame
    alive: Array
    done: Array  # True after a death, or at the frame limit, where `alive` is still True
    episode_return: Array  # the *return*: the sum of the rewards so far
    pipes: PipeState


def make_levels(course: Course | str, seeds: int | Sequence[int], max_frames: int) -> Level:
    """Generate one level for an integer `seeds`, or a batch of levels for a sequence. Each has
    every pipe that is observable within `max_frames`."""
    course = find_course(course)
    max_frames = parse_number(max_frames, int, "max_frames", low=0)
    pipe_count = count_observable_pipes(course.world, max_frames)
    seed_array = np.array(seeds, object)  # of shape () or [levels]; a seed may exceed 64 bits
    tops, gaps = np.zeros((2, *seed_array.shape, pipe_count), np.int32)
    for level_index, seed in np.ndenumerate(seed_array):
        pipes = itertools.islice(course.generate_level(seed), pipe_count)  # a finite prefix
        tops[level_index], gaps[level_index] = zip(*pipes, strict=True)
    return Level(tops, gaps, course.world, max_frames)


def reset(level: Level) -> tuple[Observation, EnvState]:
    """Start an episode."""
    state = make_initial_state(level)
    return get_observation(level, state), state


def make_initial_state(level: Level) -> EnvState:
    """Return the initial state of one level, or of each of many levels."""
    fill = partial(np.full, level.top.shape[:-1])  # that shape is () or [levels]
    pipes = PipeState(
        index=fill(0, np.int32),
        left=fill(level.world.first_pipe, np.int32),
        top=level.top[..., 0],
        gap=level.gap[..., 0],
        next_top=level.top[..., 1],
        next_gap=level.gap[..., 1],
    )
    return EnvState(
        y=fill(level.world.start_y * TENTHS, np.int32),
        t=fill(0, np.int32),
        flapped=fill(False),
        score=fill(0, np.int32),
        frame=fill(0, np.int32),
        alive=fill(True),
        done=fill(level.max_frames == 0),
        episode_return=fill(0, np.float32),
        pipes=pipes,
    )


def step(level: Level, state: EnvState, action: Any) -> tuple[Observation, EnvState, Array, Array]:
    """Run one frame, in which the bird flaps if `action` is True or above 0. Return the next
    observation, the next state, the reward and `done`. After `done`, the reward is 0."""
    world = level.world
    batch_shapes = (level.top.shape[:-1], jnp.shape(state.y), jnp.shape(action))
    if any(batch_shapes):  # broadcasting would give a wrong result, without an error
        raise ValueError(
            f"level, state and action have the batch shapes {batch_shapes}; expected one level, "
            "one state and a scalar action. For many, call jax.vmap(step)"
        )

    # Move, and then act. So `action` first changes y on the next frame.
    t = state.t + 1
    y = state.y + world.displacement(t, state.flapped)
    flap = action > 0

    # Collide and score, where the current pipe will be once it has moved.
    left = state.pipes.left - PIPE_SPEED
    is_inside_gap = world.is_inside_gap(y, state.pipes.top, state.pipes.gap)
    collided = world.is_beside_pipe(left) & ~is_inside_gap
    scored = world.has_crossed_score_line(left) & ~collided
    alive = ~collided & world.is_in_bounds(y)

    # 0.1 per frame, 5 per pipe and -1 for a collision. With a much larger collision penalty, a
    # policy would learn to leave the bounds instead, which has no penalty.
    reward = jnp.float32(0.1)
    reward += jnp.where(scored, 5, 0)
    reward -= jnp.where(collided, 1, 0)
    reward = jnp.where(state.done, 0, reward)

    frame = state.frame + 1
    next_state = state._replace(
        y=y,
        t=jnp.where(flap, 0, t),
        flapped=state.flapped | flap,
        score=state.score + scored,
        frame=frame,
        alive=alive,
        done=~alive | (frame >= level.max_frames),
        episode_return=state.episode_return + reward,
    )
    # A finished episode keeps the old value of every field.
    keep_if_done = partial(jnp.where, state.done)
    next_state = jax.tree.map(keep_if_done, state, next_state)
    next_state = next_state._replace(pipes=advance_pipes(level, state.pipes))
    return get_observation(level, next_state), next_state, reward, next_state.done


def advance_pipes(level: Level, pipes: PipeState) -> PipeState:
    """Move the pipes. When the current pipe is behind the bird, the next one becomes current."""
    world = level.world
    left = pipes.left - PIPE_SPEED
    is_passed = left + world.pipe_width < world.bird_x
    new_index = pipes.index + 2  # JAX reads an index past the end as the last index
    return PipeState(
        index=pipes.index + is_passed,
        left=jnp.where(is_passed, left + world.pipe_spacing, left),
        top=jnp.where(is_passed, pipes.next_top, pipes.top),
        gap=jnp.where(is_passed, pipes.next_gap, pipes.gap),
        next_top=jnp.where(is_passed, jnp.asarray(level.top)[new_index], pipes.next_top),
        next_gap=jnp.where(is_passed, jnp.asarray(level.gap)[new_index], pipes.next_gap),
    )


def get_observation(level: Level, state: EnvState) -> Observation:
    """The next `step` moves the bird before it acts, so this observation includes that move."""
    displacement = level.world.displacement(state.t + 1, state.flapped)
    observation = Observation(
        y=convert_to_pixels(state.y + displacement),
        speed=convert_to_pixels(displacement),
        top=state.pipes.top,
        gap=state.pipes.gap,
        distance=state.pipes.left - level.world.bird_x,
        next_top=state.pipes.next_top,
        next_gap=state.pipes.next_gap,
    )
    return jax.tree.map(jnp.float32, observation)


def convert_to_pixels(tenths: Array) -> Array:
    """Return `tenths / 10`. JAX may multiply by an inexact 0.1 instead, so only the remainder is
    divided. Integer pixel values are then exact, as in the reference engine."""
    integer_part = jnp.round(tenths / TENTHS)
    remainder = tenths - integer_part * TENTHS
    return integer_part + remainder / TENTHS


# ── 5. Rollouts ───────────────────────────────────────────────────────────────────────────────────
#
# A *rollout* runs a policy in many environments at once (`env_count` is `num_envs` in other
# libraries). `jax.vmap` *vectorizes* a function: it rewrites every operation to act along a new
# leading axis, so `jax.vmap(step)` takes many levels, states and actions. Its `in_axes` says for
# each argument which axis to map over, or None for an argument that is the same in every call.
# Its `out_axes` says the same for each result.

END_CHECK_INTERVAL = 25  # frames between tests for the end of a rollout, each of which stalls a GPU

type Policy = Callable[[Any, Observation], Numeric]  # (params, one observation) -> logit


class Transition(NamedTuple):
    """One frame of every environment. Each array is [envs]."""

    observation: Observation
    logit: Array
    action: Array  # True for a flap
    reward: Array
    valid: Array  # False if the episode was already done, so that this frame is only padding


def reset_envs(levels: Level) -> EnvState:
    """Return an initial state per level. Environments that start together have their pipes at the
    same x, so they share two fields, as scalars, which are then computed only once."""
    states = make_initial_state(levels)
    pipes = states.pipes
    shared_pipes = pipes._replace(index=pipes.index[0], left=pipes.left[0])
    return states._replace(pipes=shared_pipes)


def step_envs(
    policy: Policy, params: Any, levels: Level, states: EnvState, noise: Numeric
) -> tuple[EnvState, Transition]:
    """Run one frame in every environment. `noise` is added to the logits, for exploration."""
    # An EnvState of axes: 0 for a field that is [envs], and None for a shared scalar.
    state_axes = jax.tree.map(lambda array: 0 if array.ndim else None, states)
    observations = jax.vmap(get_observation, in_axes=(0, state_axes))(levels, states)
    logits = compute_logits(policy, params, observations)
    actions = logits + noise > 0
    in_axes = (0, state_axes, 0)  # level, state, action
    out_axes = (0, state_axes, 0, 0)  # observation, state, reward, done
    step_all = jax.vmap(step, in_axes, out_axes)
    _, next_states, rewards, _ = step_all(levels, states, actions)
    return next_states, Transition(observations, logits, actions, rewards, valid=~states.done)


def compute_logits(policy: Policy, params: Any, observations: Observation) -> Array:
    """Apply `policy` to each of `observations`, whose fields are [envs]. A policy that handles
    that axis itself, for speed, declares so with the attribute `is_vectorized = True`."""
    if not getattr(policy, "is_vectorized", False):
        policy = jax.vmap(policy, in_axes=(None, 0))
    return jnp.reshape(policy(params, observations), jnp.shape(observations.y))


def collect_trajectory(
    policy: Policy, params: Any, levels: Level, states: EnvState, noise: Array
) -> tuple[EnvState, Transition]:
    """Run one frame per row of `noise` [frames, envs]. Return the final states and the
    *trajectory*: the sequence of transitions, as one Transition whose arrays are [frames, envs]."""

    def run_frame(states: EnvState, frame_noise: Array) -> tuple[EnvState, Transition]:
        return step_envs(policy, params, levels, states, frame_noise)

    # `lax.scan` is a compilable `for` loop. This one runs
    #     for frame_noise in noise:
    #         states, transition = run_frame(states, frame_noise)
    # and stacks the transitions.
    return lax.scan(run_frame, states, noise)


def run_episodes(
    policy: Policy, params: Any, levels: Level, states: EnvState | None = None
) -> EnvState:
    """Run without noise until every episode is done, from `states` or by default from the start.
    Return the final states."""
    if states is None:
        states = reset_envs(levels)

    def is_running(states: EnvState) -> Array:
        return ~jnp.all(states.done)

    def run_interval(states: EnvState) -> EnvState:
        zero_noise = jnp.zeros(END_CHECK_INTERVAL)
        states, _ = collect_trajectory(policy, params, levels, states, zero_noise)
        return states

    # The compilable form of `while is_running(states): states = run_interval(states)`.
    return lax.while_loop(is_running, run_interval, states)


def map_population[T](function: Callable[..., T], population: Any, *shared: Any) -> T:
    """Return `function(params, *shared)` for each member of a *population*: many policies'
    parameters as one pytree, whose arrays have a new leading axis. So do those of the result.

    >>> map_population(jnp.add, np.array([1, 2, 3]), 10).tolist()
    [11, 12, 13]

    The trainers call this through `compile_for_population(function)` (section 7).
    """
    return jax.vmap(lambda params: function(params, *shared))(population)


def index_tree[T](tree: T, index: Any) -> T:
    """Return `array[index]` for each array in `tree`, to select from a population or levels."""
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)


# ── 6. Evaluation ─────────────────────────────────────────────────────────────────────────────────
#
# A policy may overfit: score well on its training levels only by memorizing them. Seeds from
# 1,000,000 upward are therefore *held out* as the *test set*; both trainers sample smaller seeds.

TEST_SEEDS = range(1_000_000, 1_000_100)
EXTENDED_TEST_SEEDS = range(3_000_000, 3_001_000)  # 100 levels give a large sampling error
LAST_TRAINING_SEED = TEST_SEEDS.start - 1
TEST_FRAMES = 5_000
LEVELS_PER_BATCH = 2_000  # bounds the memory used to evaluate many levels


class EpisodeResult(NamedTuple):
    seed: int
    pipes_cleared: int
    death_frame: int | None  # None if the bird survived


def sample_training_seeds(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(TEST_SEEDS.start, size=count).tolist()


def evaluate(
    policy: Policy,
    params: Any = None,
    course: Course | str | None = None,
    seeds: Sequence[int] = TEST_SEEDS,
    frames: int = TEST_FRAMES,
) -> list[EpisodeResult]:
    """Run one episode of at most `frames` frames per seed; by default, on the test set. `course`
    defaults to the one on which the policy was trained, or else to "article"."""
    course = course or get_training_course(params, policy) or "article"
    run_policy = compile_function(partial(run_episodes, policy))  # `jax.jit`; see section 7
    results = []
    for seed_batch in itertools.batched(seeds, LEVELS_PER_BATCH):
        levels = make_levels(course, seed_batch, frames)
        final_states = jax.device_get(run_policy(params, levels))  # to NumPy arrays
        for index, seed in enumerate(seed_batch):
            score = int(final_states.score[index])
            death_frame = None if final_states.alive[index] else int(final_states.frame[index])
            results.append(EpisodeResult(int(seed), score, death_frame))
    return results


def get_training_course(*objects: Any) -> Course | str | None:
    """Return the `course` attribute of the first of `objects` that has one, as a NEAT network and
    a GA policy do. A hand-written policy has none."""
    for candidate in objects:
        if getattr(candidate, "course", None):
            return candidate.course
    return None


def summarise(results: list[EpisodeResult]) -> dict[str, float]:
    scores = [result.pipes_cleared for result in results]
    p10, median, p90 = np.percentile(scores, [10, 50, 90]).round(6).tolist()
    return {
        "mean": fmean(scores),
        "median": median,
        "p10": p10,
        "p90": p90,
        "minimum": min(scores),
        "survival": fmean(result.death_frame is None for result in results),
    }


# ══════════════════════════ The reading path continues in ga_baseline.py ══════════════════════════
#
# ── 7. Compilation ────────────────────────────────────────────────────────────────────────────────
#
# Vectorized policies execute in lockstep: all evaluate both sides of a branch, and all run until
# the last episode ends. A GPU has thousands of slow cores, so there the entire population is
# vectorized. A CPU has a few fast cores, so there it is split into small *chunks*, which are
# vectorized separately and distributed over threads. Commands use a GPU if JAX_PLATFORMS=cuda.

# More threads than cores, so that no core idles while a slow chunk finishes.
THREAD_COUNT = min(32, (os.cpu_count() or 1) + 4)

# XLA, JAX's compiler, reads these variables on its first use.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_cpu_prefer_vector_width=512 "  # use the CPU's widest vector instructions
    "--xla_backend_extra_options="
    "xla_cpu_small_while_loop_byte_threshold=1000000000,"  # compile each loop to one CPU routine
    "xla_cpu_disable_loop_unrolling=true",  # reduces that routine's compilation time
)
# With one core, its thread pool would have one thread, which can round differently.
os.environ.setdefault("PJRT_NPROC", str(THREAD_COUNT))
# By default, the first process takes 75% of a GPU's memory, and a second one fails.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def is_gpu_backend() -> bool:
    return jax.default_backend() != "cpu"


def compile_function[T](function: Callable[..., T]) -> Callable[..., T]:
    """Apply `jax.jit` to `function`, in 32-bit precision regardless of JAX's configuration."""
    compiled_function = jax.jit(function)

    @jax.enable_x64(False)
    def call_compiled(*arguments: Any) -> T:
        try:
            return compiled_function(*arguments)
        except FloatingPointError:
            print_warning("a result contains NaN. Locating its source line may take a minute.")
        # Reached only with JAX_DEBUG_NANS=1. Compiled code cannot report which line produced the
        # NaN, so rerun `function` one operation at a time, and raise at the first NaN or infinity.
        with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(True):
            return function(*jax.device_put(arguments))

    return call_compiled


def compile_for_population[T](
    function: Callable[..., T], max_parallel: int, cpu_chunk_size: int
) -> Callable[..., T]:
    """Return a compiled `map_population(function, ...)`, which runs at most `max_parallel` members
    at a time, rounded up to whole chunks.

    Every chunk has the same size, because each new array shape triggers a compilation. On a CPU it
    is `cpu_chunk_size` for any core count, because chunks of other sizes may round differently.

    >>> add_to_population = compile_for_population(jnp.add, max_parallel=3, cpu_chunk_size=2)
    >>> add_to_population(np.array([1, 2, 3]), 10).tolist()
    [11, 12, 13]
    """
    chunk_size = max_parallel if is_gpu_backend() else cpu_chunk_size
    thread_count = min(THREAD_COUNT, math.ceil(max_parallel / chunk_size))

    @compile_function
    def map_chunk(chunk: Any, *shared: Any) -> T:
        if chunk_size > 1:
            return map_population(function, chunk, *shared)
        # For one member, a loop is equivalent to `vmap`, and compiles faster.
        return lax.map(lambda params: function(params, *shared), chunk)

    @jax.enable_x64(False)
    def run_population(population: Any, *shared: Any) -> T:
        shared = jax.device_put(shared)  # once for all chunks
        size = len(jax.tree.leaves(population)[0])

        def run_chunk(start: int) -> T:
            indices = np.arange(start, start + chunk_size).clip(max=size - 1)  # padded by repeats
            return jax.device_get(map_chunk(index_tree(population, indices), *shared))

        with ThreadPoolExecutor(thread_count) as pool:  # compiled code runs in parallel threads
            results = list(pool.map(run_chunk, range(0, size, chunk_size)))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:size], *results)

    return run_population


# ── 8. Perfect play ───────────────────────────────────────────────────────────────────────────────
#
# Some levels cannot be completed, so a score must be compared with the best possible one. There are
# 2^5000 action sequences of 5,000 frames, but few states: a bird's state is only its y and its jump
# state. The search therefore tracks the *set* of states reachable without dying, frame by frame.
#
# A set is a *bitset*: a boolean table with one row per y and one column per level, packed eight
# columns per byte. Moving all its birds is one row shift, and applying a pipe is one `&`.


class JumpState(NamedTuple):
    """The fields of a Bird that determine its next displacement."""

    t: int
    flapped: bool


JUST_FLAPPED = JumpState(0, flapped=True)
type ReachableStates = dict[JumpState, Array]  # each value is a bitset, [y values, envs / 8]


def shift_rows(table: Array, offset: int) -> Array:
    """Shift the rows of `table` down by `offset`, or up if it is negative, filling with zeros."""
    shifted = np.zeros_like(table)
    if offset >= 0:
        shifted[offset:] = table[: len(table) - offset]
    else:
        shifted[:offset] = table[-offset:]
    return shifted


def get_next_jump_state(world: World, jump_state: JumpState) -> JumpState:
    """Advance `jump_state` without a flap. At terminal speed, t has no effect and is held fixed."""
    t, flapped = jump_state
    displacement = world.displacement(t + 1, flapped)
    if displacement > 0 and displacement == world.displacement(t + 2, flapped):
        return jump_state
    return JumpState(t + 1, flapped)


def advance_reachable_states(
    world: World, reachable: ReachableStates, safe_mask: Array, resolution: int
) -> ReachableStates:
    """Move every state in `reachable`, keep those in `safe_mask`, and apply both actions."""
    next_reachable: ReachableStates = {JUST_FLAPPED: np.zeros_like(safe_mask)}
    for jump_state, bitset in reachable.items():
        displacement = world.displacement(jump_state.t + 1, jump_state.flapped)
        shifted = shift_rows(bitset, displacement // resolution)
        shifted &= safe_mask
        if shifted.max() == 0:  # the set is empty
            continue
        next_reachable[JUST_FLAPPED] |= shifted
        state_without_flap = get_next_jump_state(world, jump_state)
        if state_without_flap in next_reachable:
            shifted |= next_reachable[state_without_flap]
        next_reachable[state_without_flap] = shifted
    return next_reachable


def search_perfect_play(levels: Level) -> Array:
    """Return the latest possible death frame, [envs], or `max_frames + 1` if a bird can survive."""
    world = levels.world
    env_count = len(levels.top)
    resolution = math.gcd(world.compute_y_resolution(False), world.compute_y_resolution(True))
    # Only heights in bounds have a row. The shape [y values, 1] broadcasts across environments.
    y = np.arange(world.ceiling * TENTHS, world.floor * TENTHS, resolution)[:, None]

    def pack_bitset(mask: Array) -> Array:
        return np.packbits(np.broadcast_to(mask, (len(y), env_count)), axis=1)

    @lru_cache(maxsize=1)  # a bird is beside the same pipe for many frames
    def compute_gap_mask(pipe_index: int) -> Array:
        is_inside = world.is_inside_gap(y, levels.top[:, pipe_index], levels.gap[:, pipe_index])
        return pack_bitset(is_inside)

    bounds_mask = pack_bitset(world.is_in_bounds(y))
    reachable = {JumpState(0, flapped=False): pack_bitset(y == world.start_y * TENTHS)}
    death_frame = np.ones(env_count, int)
    for frame in range(1, levels.max_frames + 1):
        pipe = get_current_pipe(world, frame)
        is_beside_pipe = world.is_beside_pipe(pipe.left - PIPE_SPEED)
        safe_mask = compute_gap_mask(pipe.index) if is_beside_pipe else bounds_mask
        reachable = advance_reachable_states(world, reachable, safe_mask, resolution)
        # Every surviving bird can flap, so the set for JUST_FLAPPED contains every reachable y.
        packed_alive = np.bitwise_or.reduce(reachable[JUST_FLAPPED])  # [envs / 8]
        alive = np.unpackbits(packed_alive, count=env_count)  # 0 or 1
        if not alive.any():
            break
        death_frame += alive
    return death_frame


def compute_score_at_frame(world: World, frame: int) -> int:
    """Return the score of a bird that is alive at the end of `frame`."""
    distance_past_line = world.score_line - world.first_pipe + PIPE_SPEED * frame  # of pipe 0
    return max(0, math.ceil(distance_past_line / world.pipe_spacing))


class DeathAnalysis(NamedTuple):
    perfect: EpisodeResult  # the result of perfect play on the level where the bird died
    avoidable: bool  # whether perfect play passes the pipe at which the bird died
    gap: int  # that pipe's gap size


def analyze_deaths(
    results: list[EpisodeResult], course: Course, max_frames: int
) -> Iterator[DeathAnalysis]:
    """Yield one analysis per death in `results`. A survivor's result already equals the optimum."""
    world = course.world
    death_frames = {result.seed: result.death_frame for result in results if result.death_frame}
    search_frames = max_frames + world.count_frames_to_pass()  # `max_frames` may end within a pipe
    for seed_batch in itertools.batched(death_frames, LEVELS_PER_BATCH):
        levels = make_levels(course, seed_batch, search_frames)
        for env_index, last_frame in enumerate(search_perfect_play(levels).tolist()):
            seed = seed_batch[env_index]
            score = compute_score_at_frame(world, min(last_frame - 1, max_frames))
            perfect = EpisodeResult(seed, score, last_frame if last_frame <= max_frames else None)
            death_pipe_index = get_current_pipe(world, death_frames[seed]).index
            avoidable = get_current_pipe(world, last_frame).index > death_pipe_index
            yield DeathAnalysis(perfect, avoidable, int(levels.gap[env_index, death_pipe_index]))


def build_report(results: list[EpisodeResult], course: Course, max_frames: int) -> dict[str, Any]:
    """Compare `results` with perfect play on the same levels. Return the data of exam.json."""
    deaths = list(analyze_deaths(results, course, max_frames))
    perfect_results = [result for result in results if result.death_frame is None]
    perfect_results += [death.perfect for death in deaths]
    summary = summarise(results)
    for name, value in summarise(perfect_results).items():
        summary[f"perfect_{name}"] = value
    return {
        "course": course.name,
        "results": [result._asdict() for result in results],
        "summary": summary,
        "avoidable_gaps": sorted(death.gap for death in deaths if death.avoidable),
    }


# Most fields are the keys of a report and of its summary. `last` is its last result.
REPORT_TEMPLATE = """\
Pipes on {course} levels {results[0][seed]:,} to {last[seed]:,}, {max_frames:,} frames each
                    mean    median       p10       p90   minimum  survival
this policy   {mean:10.1f}{median:10.1f}{p10:10.1f}{p90:10.1f}{minimum:10.1f}{survival:10.0%}
perfect play  {perfect_mean:10.1f}{perfect_median:10.1f}{perfect_p10:10.1f}{perfect_p90:10.1f}\
{perfect_minimum:10.1f}{perfect_survival:10.0%}
Deaths: {unavoidable_count:,} unavoidable and {avoidable_count:,} avoidable"""


def format_report(report: dict[str, Any], max_frames: int) -> str:
    results = report["results"]
    gaps = report["avoidable_gaps"]
    death_count = sum(result["death_frame"] is not None for result in results)
    text = REPORT_TEMPLATE.format(
        **report,
        last=results[-1],
        max_frames=max_frames,
        unavoidable_count=death_count - len(gaps),
        avoidable_count=len(gaps),
        **report["summary"],
    )
    if gaps:
        text += f", at gaps of {min(gaps)} to {max(gaps)} px (median {np.median(gaps):g})"
    return text


def describe_episode_end(bird: Bird, game: Game) -> str:
    frame = bird.death_frame
    if frame is None:
        return f"{bird.score} pipes, alive at frame {game.frame}"
    (death,) = analyze_deaths([EpisodeResult(game.seed, bird.score, frame)], game.course, frame)
    cause = "hit" if game.world.is_in_bounds(bird.y) else "out of bounds before"
    cause += f" pipe {get_current_pipe(game.world, frame).index + 1}, a gap of {death.gap} px"
    comparison = "perfect play passes it" if death.avoidable else "perfect play gets no further"
    return f"{bird.score} pipes, died on frame {frame}: {cause}; {comparison}"


# ── 9. Rendering ──────────────────────────────────────────────────────────────────────────────────
#
# Rendering reads a Game and never modifies it. Pygame can draw on a Surface, an in-memory image,
# without a display, so windows and GIFs show identical images.

ASSETS = Path(__file__).resolve().with_name("neatbird_assets")  # in a pip installation
if not ASSETS.is_dir():
    ASSETS = ASSETS.with_name("assets")
DARK_COLOR = "#1d2b3a"
WING_SPRITE_CYCLE = (1, 0, 1, 2)  # sprite indices: wing level, up, level, down


def get_bird_color(color_index: int) -> str:
    """Consecutive hues differ by the golden angle, so they never repeat. Index 0 is yellow."""
    hue = (47 + 137.5 * color_index) % 360
    saturation = 75 - 20 * (color_index % 3)
    return pygame.Color.from_hsva(hue, saturation, 100, 100).hex


@cache
def load_sprite(name: str, width: int, height: int, flags: int = pygame.SRCALPHA) -> pygame.Surface:
    """Load and scale the image `name`. With `flags=0` it is opaque, and draws many times faster."""
    source = pygame.image.load(ASSETS / f"{name}.png")
    image = pygame.Surface(source.size, flags, 32)  # scaling needs 32 bits; a PNG may have 8
    image.blit(source)
    return pygame.transform.smoothscale(image, (width, height))


@cache
def render_bird_sprite(world: World, wing_index: int, angle: int, color: str) -> pygame.Surface:
    """Tint the pure gray pixels (the feathers) with `color`, and rotate by `angle` degrees."""
    # Rotating at twice the size antialiases the edges.
    image = load_sprite(f"bird_{wing_index}", 2 * world.bird_width, 2 * world.bird_height).copy()
    rgb = pygame.surfarray.pixels3d(image)  # [width, height, 3], a view of the image's pixels
    is_gray = np.ptp(rgb, axis=2) == 0
    rgb[is_gray] = rgb[is_gray] / 255 * pygame.Color(color)[:3]
    return pygame.transform.rotozoom(image, angle, scale=0.5)


def get_pipe_sprites(world: World, pipe: Pipe) -> list[tuple[pygame.Surface, tuple[int, int]]]:
    """Return the sprites above and below the gap of `pipe`, each with its top-left corner."""
    lower_sprite = load_sprite("pipe", world.pipe_width, world.height)
    upper_sprite = pygame.transform.flip(lower_sprite, flip_x=False, flip_y=True)
    return [
        (upper_sprite, (pipe.left, pipe.top - world.height)),
        (lower_sprite, (pipe.left, pipe.top + pipe.gap)),
    ]


def has_mask_collision(world: World, bird: Bird, pipe: Pipe) -> bool:
    """Test the sprites' pixels. The bird is rounded, so this is more lenient than the box test."""
    if not has_box_collision(world, bird, pipe):  # a much cheaper necessary condition
        return False
    bird_mask = pygame.mask.from_surface(load_sprite("bird_1", world.bird_width, world.bird_height))
    bird_y = round(bird.y / TENTHS)
    for pipe_sprite, (x, y) in get_pipe_sprites(world, pipe):
        offset = (x - world.bird_x, y - bird_y)
        if bird_mask.overlap(pygame.mask.from_surface(pipe_sprite), offset):
            return True
    return False


@lru_cache(maxsize=4096)  # more than the labels of the largest network
def render_text(text: str, size: int, color: str, background: str | None) -> pygame.Surface:
    """Text takes most of a frame's rendering time unless it is cached. The cache holds images
    instead of fonts, because `pygame.quit` invalidates every font."""
    pygame.font.init()
    encoded_text = f" {text} ".encode(errors="replace")  # a file name may not be valid Unicode
    return pygame.font.Font(None, size).render(encoded_text, True, color, background)


def draw_text(
    canvas: pygame.Surface,
    text: str,
    size: int,
    color: str = "white",
    background: str | None = DARK_COLOR,
    **position: Any,
) -> None:
    """`position` is a Rect attribute, such as `right=`."""
    label = render_text(text, size, color, background)
    canvas.blit(label, label.get_rect(**position))


def draw_bird(canvas: pygame.Surface, game: Game, bird: Bird, color: str) -> None:
    world = game.world
    last_frame = bird.death_frame or game.frame
    speed = world.displacement(bird.t, bird.flapped) / TENTHS
    angle = np.clip(round(-2 * speed), -45, 25)  # in degrees; a rising bird points upward
    wing_index = WING_SPRITE_CYCLE[last_frame // 3 % 4]  # each for 3 frames
    image = render_bird_sprite(world, wing_index, angle, color)
    scroll_offset = PIPE_SPEED * (game.frame - last_frame)  # a dead bird scrolls with the pipes
    x = world.bird_x - scroll_offset + world.bird_width // 2
    y = bird.y // TENTHS + world.bird_height // 2
    canvas.blit(image, image.get_rect(center=(x, y)))


def render_game(game: Game, colors: Sequence[str]) -> pygame.Surface:
    """`colors` has one entry per bird."""
    world = game.world
    canvas = pygame.Surface((world.width, world.height))
    canvas.blit(load_sprite("sky", max(1200, world.width), world.ground, flags=0))
    for pipe in game.pipes:
        canvas.blits(get_pipe_sprites(world, pipe))
    tile = load_sprite("ground", 300, 90, flags=0)
    scroll_offset = PIPE_SPEED * game.frame % tile.width
    for x in range(-scroll_offset, world.width, tile.width):
        canvas.blit(tile, (x, world.ground))
    for index in reversed(range(len(colors))):  # bird 0 is drawn on top
        draw_bird(canvas, game, game.birds[index], colors[index])
    caption = f"{game.course.name} level {game.seed}, frame {game.frame}"
    draw_text(canvas, caption, 26, bottom=world.height - 24)
    best_score = max(bird.score for bird in game.birds)
    draw_text(canvas, f"pipes: {best_score}", 56, right=world.width)
    return canvas


# ── 10. Charts and diagrams ───────────────────────────────────────────────────────────────────────
#
# An SVG image is text with one element per shape. A path's commands draw a line: M moves to a
# point, H continues horizontally to an x, and C continues along a curve.

CHART_COLORS = "#111111 #1f6fd0 #e8590c #2b9348 #c2189b #00a5b8 #8a5a2b #c9a400 #7048e8".split()

SVG_TEMPLATE = """\
<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"
viewBox="0 0 {width} {height}" font-family="sans-serif" text-anchor="middle" stroke-linecap="round">
<rect width="{width}" height="{height}" fill="white"/>
{body}
</svg>
"""
TEXT_TEMPLATE = '<text x="{:.1f}" y="{:.1f}" dy="0.35em" font-size="{}" fill="{}">{}</text>'
PATH_TEMPLATE = """\
<path d="{}" fill="none" stroke="{}" stroke-width="{:.1f}" stroke-dasharray="{}">\
<title>{}</title></path>"""


def format_svg(width: int, height: int, elements: Iterable[str]) -> str:
    return SVG_TEMPLATE.format(width=width, height=height, body="\n".join(elements))


def format_svg_text(x: float, y: float, text: str, size: int = 14, color: str = DARK_COLOR) -> str:
    return TEXT_TEMPLATE.format(x, y, size, color, html.escape(text))


def format_svg_path(
    commands: str, color: str, width: float, tooltip: str = "", dashes: str = "none"
) -> str:
    return PATH_TEMPLATE.format(commands, color, width, dashes, html.escape(tooltip))


def compute_axis_ticks(max_value: float) -> range:
    """Return round tick values from 0 to at least `max_value`, with at most 8 intervals.

    >>> list(compute_axis_ticks(43.5))
    [0, 10, 20, 30, 40, 50]
    """
    upper_limit = max(1, math.ceil(max_value))
    spacing = 1
    factors = itertools.cycle([2, 2.5, 2])  # 1, 2, 5, 10, 20, 50, ...
    while upper_limit > 8 * spacing:
        spacing = round(spacing * next(factors))
    return range(0, upper_limit + spacing, spacing)


def generate_chart_elements(
    title: str, x_values: Sequence[float], curves: Mapping[str, Any], top: int, height: int
) -> Iterator[str]:
    """Plot the y values of each of `curves`. The plot area spans 50 to 570 in x."""
    x_ticks = compute_axis_ticks(max(x_values))
    y_ticks = compute_axis_ticks(max(map(max, curves.values())))
    scale_x: Callable = partial(np.interp, xp=[0, x_ticks[-1]], fp=[50, 570])
    scale_y: Callable = partial(np.interp, xp=[0, y_ticks[-1]], fp=[top + height, top])
    yield format_svg_text(310, top - 20, title, size=16)
    for tick in x_ticks:
        yield format_svg_text(scale_x(tick), scale_y(0) + 16, str(tick))
    for tick in y_ticks:
        y = scale_y(tick)
        yield format_svg_text(26, y, str(tick))
        yield format_svg_path(f"M 50 {y} H 570", NEUTRAL_COLOR, width=1)
    for index, (name, y_values) in enumerate(curves.items()):
        points = " ".join(map("{:.1f},{:.1f}".format, scale_x(x_values), scale_y(y_values)))
        color = CHART_COLORS[index]
        yield format_svg_path(f"M {points} h 0", color, 2.5, name)  # "h 0" makes one point visible
        yield format_svg_text(690, top + 22 * index, name, color=color)


# A network's SVG file and its panel in a window show the same diagram. Its columns are the layers,
# and every node has its own row. A node is 8 font sizes wide and 2 high.

POSITIVE_COLOR = "#339af0"
NEGATIVE_COLOR = "#ff922b"
NEUTRAL_COLOR = "#e3e8ee"
SVG_LEGEND = "Blue: positive weight, orange: negative, thick: large, dashed: disabled"
PANEL_LEGEND = "Lines: weights. Nodes: values. Blue: positive, orange: negative, dashed: disabled"
PANEL_WIDTH = 860
# The fields are the start's x and y, the x of the curve's left, middle and right, and the end's y.
CURVE_TEMPLATE = "M {0:.1f} {1:.1f} H {2:.1f} C {3:.1f} {1:.1f} {3:.1f} {5:.1f} {4:.1f} {5:.1f}"


class Connection(NamedTuple):
    src: str  # a node's label
    dst: str
    weight: float
    enabled: bool = True
    tooltip: str = ""


@dataclass(eq=False)  # hashable by identity, for `render_connections`
class Diagram:
    layers: list[list[str]]  # the nodes' labels, from the inputs to the output
    connections: list[Connection]
    compute_values: Callable[[Observation], Mapping[str, float]]  # label -> the node's value


class Layout(NamedTuple):
    centers: dict[str, tuple[float, float]]  # by label
    column_width: float
    font_size: int


def compute_layout(diagram: Diagram, width: int, height: int) -> Layout:
    """Distribute each layer over the full height, and then assign rows in that order."""
    nodes = []
    for column, labels in enumerate(diagram.layers):
        for index, label in enumerate(labels):
            nodes.append(((index + 0.5) / len(labels), column, label))
    column_width = width / len(diagram.layers)
    row_height = (height - 40) / len(nodes)  # the legend is below the last row
    centers = {}
    for row, (_, column, label) in enumerate(sorted(nodes)):
        centers[label] = ((column + 0.5) * column_width, (row + 0.7) * row_height)
    font_size = min(row_height / 2.5, column_width / 13, 24)
    return Layout(centers, column_width, math.ceil(font_size))


def get_sign_color(value: float) -> str:
    return POSITIVE_COLOR if value > 0 else NEGATIVE_COLOR


def generate_connection_paths(diagram: Diagram, layout: Layout) -> Iterator[str]:
    """A connection follows its source's row, and curves only between two columns, just before its
    destination, so it never passes behind a node. A source's connections start at different
    heights, in the order of their destinations, so that none hides another."""
    centers, column_width, font_size = layout
    total_counts = Counter(connection.src for connection in diagram.connections)
    counts: Counter[str] = Counter()
    for connection in sorted(diagram.connections, key=lambda each: centers[each.dst][1]):
        src, dst, weight, enabled, tooltip = connection
        counts[src] += 1
        x1, y1 = centers[src]
        y1 += 2.3 * font_size * (counts[src] / (total_counts[src] + 1) - 0.5)
        x2, y2 = centers[dst]
        middle = x2 - column_width / 2  # between the two columns
        radius = column_width / 2 - 4 * font_size
        commands = CURVE_TEMPLATE.format(x1, y1, middle - radius, middle, middle + radius, y2)
        width = font_size / 18 * min(4.5, 1.5 + math.log1p(abs(weight)))
        dashes = "none" if enabled else "4 7"
        yield format_svg_path(commands, get_sign_color(weight), width, tooltip, dashes)


def render_diagram_svg(diagram: Diagram) -> str:
    width = 250 * len(diagram.layers)
    height = 40 + 40 * sum(map(len, diagram.layers))  # rows of this height give a font size of 16
    layout = compute_layout(diagram, width, height)
    elements = list(generate_connection_paths(diagram, layout))
    for label, (x, y) in layout.centers.items():
        # A node is a thick line with round ends.
        elements.append(format_svg_path(f"M {x - 48} {y} h 96", NEUTRAL_COLOR, width=32))
        elements.append(format_svg_text(x, y, label, size=16))
    elements.append(format_svg_text(width / 2, height - 14, SVG_LEGEND))
    return format_svg(width, height, elements)


@lru_cache(maxsize=1)
def render_connections(diagram: Diagram, height: int) -> tuple[pygame.Surface, Layout]:
    """Connections are the same on every frame. Pygame loads an SVG's lines, but not its text."""
    layout = compute_layout(diagram, PANEL_WIDTH, height)
    svg = format_svg(PANEL_WIDTH, height, generate_connection_paths(diagram, layout))
    image = pygame.Surface((PANEL_WIDTH, height))  # opaque, so that it draws many times faster
    image.blit(pygame.image.load(io.BytesIO(svg.encode())))
    return image, layout


def draw_panel(panel: pygame.Surface, diagram: Diagram, observation: Observation) -> None:
    """Color each node by its value for `observation`: more intensely, up to a magnitude of 1."""
    connections, (centers, _, font_size) = render_connections(diagram, panel.height)
    panel.blit(connections)
    values = diagram.compute_values(observation)
    for label, center in centers.items():
        value = values.get(label, 0)  # a node with no enabled connection has none
        color = pygame.Color(NEUTRAL_COLOR).lerp(get_sign_color(value), min(1, abs(value)))
        box = pygame.Rect(0, 0, 8 * font_size, 2 * font_size).move_to(center=center)
        pygame.draw.rect(panel, color, box, border_radius=font_size)
        draw_text(panel, label, round(1.5 * font_size), DARK_COLOR, None, center=center)
    draw_text(panel, PANEL_LEGEND, 26, DARK_COLOR, None, x=50, bottom=panel.height - 4)


# ── 11. Windows and GIFs ──────────────────────────────────────────────────────────────────────────

GIF_FPS = 15  # approximate
GIF_IMAGES_PER_END = 120  # a long episode's GIF has its first and last 8 s
WATCH_FRAMES = 1_200  # the limit per generation, as a good policy's episode lasts minutes
WATCH_SPEED = 4  # the initial playback speed, at which those frames take 10 s
WATCH_SEED = 101_674  # an `article` level whose gaps narrow gradually, from 240 to 148 px
WATCH_TITLE = "generation {}     champion's mean: {:.1f}"
PLAYBACK_HELP = "space: speed x{}    P: pause    right: step    S: skip    Esc: close"
DISPLAY_VARIABLES = {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"}
NO_DISPLAY_MESSAGE = "a window requires a display, and there is none; replay with --gif"
NEXT_SPEED = {1: 4, 4: 16, 16: 1}  # frames per displayed image; the space bar cycles through them
# Our letter keys by their position, for keyboard layouts that have no Latin letters.
KEYS_BY_SCANCODE = {
    pygame.KSCAN_P: pygame.K_p,
    pygame.KSCAN_R: pygame.K_r,
    pygame.KSCAN_S: pygame.K_s,
}


class Scene(NamedTuple):
    game: Game
    groups: list[str]  # each bird's group, which has one color and one line of the legend
    title: str  # above the panel; if it is empty, the group of the panel's bird
    diagrams: Sequence[Diagram]  # of the first birds. A panel shows the longest survivor's.


def render_scene(scene: Scene) -> pygame.Surface:
    game, groups, title, diagrams = scene
    members = defaultdict(list)
    for group, bird in zip(groups, game.birds, strict=True):
        members[group].append(bird)
    colors = {group: get_bird_color(index) for index, group in enumerate(members)}
    image = render_game(game, [colors[group] for group in groups])
    for row, (group, birds) in enumerate(members.items()):
        label = group.removesuffix(".json")[-18:]  # a longer one would hide the birds
        status = f"score {birds[0].score}"
        if len(birds) > 1:
            status = f"{sum(bird.death_frame is None for bird in birds)} of {len(birds)} alive"
        draw_text(image, f"{label}: {status}", 24, colors[group], top=17 * row)
    if not diagrams:
        return image

    # In a tie, `max` returns the first index, and the last file is usually the latest champion.
    indices = reversed(range(len(diagrams)))
    index = max(indices, key=lambda index: game.birds[index].death_frame or math.inf)
    canvas = pygame.Surface((image.width + PANEL_WIDTH, image.height))
    canvas.blit(image)
    group = groups[index]
    draw_text(canvas, title or group[-36:], 60, colors[group], None, x=image.width, y=8)
    panel = canvas.subsurface(image.width, 56, PANEL_WIDTH, image.height - 56)
    draw_panel(panel, diagrams[index], game.birds[index].observation)
    return canvas


def autopilot(policy: Policy, params: Any) -> Controller:
    """Return a controller for the reference engine, which takes the actions of `policy`."""

    @compile_function
    def compute_logit(params: Any, values: Array) -> Array:
        observations = Observation(*values[:, None])  # a rollout's shape, with one environment
        return compute_logits(policy, params, observations)

    def select_action(observation: Observation) -> bool:
        values = np.array(observation, np.float32)  # passing one array to JAX is faster than seven
        return compute_logit(params, values).item() > 0

    params = jax.device_put(params)  # once, instead of on every frame
    select_action.course = get_training_course(params, policy)  # type: ignore[attr-defined]
    return select_action


def compile_playback(course: Course, policy: Policy) -> Callable[[Any], Game]:
    """Return a function from a population to its Game on level WATCH_SEED. JAX computes all the
    actions in advance, much faster than `autopilot`, and the reference engine plays them back."""
    levels = make_levels(course, [WATCH_SEED], WATCH_FRAMES)

    @compile_function
    @jax.vmap
    def compute_flaps(params: Any) -> Array:
        zero_noise = jnp.zeros(WATCH_FRAMES)
        _, trajectory = collect_trajectory(policy, params, levels, reset_envs(levels), zero_noise)
        return trajectory.action.ravel()  # [frames], as there is one environment

    def make_controller(flaps: list[bool]) -> Controller:
        return lambda observation: flaps.pop(0)

    def start_game(population: Any) -> Game:
        all_flaps = compute_flaps(population).tolist()  # [birds, frames]
        return Game(course, WATCH_SEED, map(make_controller, all_flaps))

    return start_game


def poll_keys() -> list[int]:
    """Return the keys pressed since the last call. A click maps to space, and closing to escape."""
    keys = []
    for event in pygame.event.get():
        if event.type == pygame.KEYDOWN:
            is_ascii = 0 < event.key < 128
            keys.append(event.key if is_ascii else KEYS_BY_SCANCODE.get(event.scancode, event.key))
        elif event.type == pygame.MOUSEBUTTONDOWN and event.button <= 3:  # higher ones scroll
            keys.append(pygame.K_SPACE)
        elif event.type in (pygame.WINDOWCLOSE, pygame.QUIT):
            keys.append(pygame.K_ESCAPE)
    return keys


def check_display() -> None:
    if sys.platform == "linux" and not os.environ.keys() & DISPLAY_VARIABLES:
        raise UserError(NO_DISPLAY_MESSAGE)


class Window:
    """Displays images at a fixed frame rate, scaled to fit the screen, and reports key presses."""

    def __init__(self, size: tuple[int, int], speed: int = 1) -> None:
        # Otherwise SDL handles SIGTERM, which then does not end the process.
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
        check_display()
        self.owns_display = not pygame.display.get_init()  # or else the caller is using it
        pygame.display.init()
        if pygame.display.get_driver() == "offscreen":  # SDL's fallback, with invisible windows
            raise UserError(NO_DISPLAY_MESSAGE)
        self.image = pygame.Surface(size)  # the latest one
        desktop = pygame.Rect((0, 0), pygame.display.get_desktop_sizes()[0])
        fitted_area = self.image.get_rect().fit(desktop.scale_by(0.9, 0.8))
        # Both sizes have one aspect ratio, so `min` selects the smaller.
        self.native_window = pygame.Window("NEATBird", min(size, fitted_area.size), resizable=True)
        self.is_open = True
        self.clock = pygame.time.Clock()
        self.speed = speed
        self.paused = False

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.native_window.destroy()
            pygame.event.pump()  # macOS removes the window only when events are processed
            if self.owns_display:
                pygame.display.quit()

    def show_image(self, image: pygame.Surface, fps: int) -> list[int]:
        """Display `image` for 1 / `fps` seconds, and return the keys that were pressed."""
        self.image = image
        screen = self.native_window.get_surface()
        screen.fill(DARK_COLOR)
        viewport = image.get_rect().fit(screen.get_rect())
        screen.blit(pygame.transform.smoothscale(image, viewport.size), viewport)
        self.native_window.flip()
        self.clock.tick(fps)
        keys = poll_keys()
        if pygame.K_ESCAPE in keys:
            self.close()
        return keys

    def handle_playback_keys(self, keys: list[int]) -> int:
        """Apply the speed, pause and single-step `keys`. Return the number of frames to advance."""
        if pygame.K_SPACE in keys:
            self.speed = NEXT_SPEED[self.speed]
        if pygame.K_RIGHT in keys:
            self.paused = True
        elif pygame.K_p in keys:
            self.paused = not self.paused
        if self.paused:
            return keys.count(pygame.K_RIGHT)
        return self.speed

    def wait_for_result(self, future: Future[Any]) -> Any:
        while self.is_open and not future.done():  # keep responding to the keyboard
            self.handle_playback_keys(self.show_image(self.image, fps=10))
        return future.result()

    def show_episode(self, scene: Scene, max_frames: int) -> None:
        """Run and display `scene`. The keyboard controls only the playback."""
        keys: list[int] = []
        while self.is_open and scene.game.is_running(max_frames) and pygame.K_s not in keys:
            target_frame = scene.game.frame + self.handle_playback_keys(keys)
            scene.game.run_until_frame(min(max_frames, target_frame))
            image = render_scene(scene)
            draw_text(image, PLAYBACK_HELP.format(self.speed), 26, bottom=image.height)
            keys = self.show_image(image, scene.game.world.fps)


def watch_generations[T](
    generations: Iterable[T], course: Course, policy: Policy, make_view: Callable[[T], Any]
) -> Iterator[T]:
    """Yield each of `generations`, and then show it in a window. `make_view` returns its
    population, with the champion first, its Scene's `groups` and `title`, and the champion's
    Diagram. Only the main thread can use a window, so another one trains the next generation."""
    window = Window((course.world.width + PANEL_WIDTH, course.world.height), WATCH_SPEED)
    draw_text(window.image, "Training the first generation...", 56)
    start_game = compile_playback(course, policy)

    def prepare_scenes() -> Iterator[tuple[T, Any]]:
        scene = None
        for generation in generations:
            if window.is_open:  # a closed one ignores `scene`
                population, groups, title, diagram = make_view(generation)
                scene = Scene(start_game(population), groups, title, [diagram])
            yield generation, scene

    prepare_next = partial(next, prepare_scenes(), None)  # returns None after the last generation
    with ThreadPoolExecutor(1) as pool, contextlib.closing(window):
        pending = pool.submit(prepare_next)
        while result := window.wait_for_result(pending):
            pending = pool.submit(prepare_next)
            generation, scene = result
            yield generation
            window.show_episode(scene, WATCH_FRAMES)


def copy_scene(scene: Scene) -> Scene:
    """Return a snapshot of `scene`, which later steps of its game do not modify."""
    game = copy(scene.game)
    game.birds = [copy(bird) for bird in game.birds]
    game.pipes = [copy(pipe) for pipe in game.pipes]
    return scene._replace(game=game)


def save_gif(scene: Scene, max_frames: int, path: Path) -> None:
    """Run `scene` to completion, and write its first and last frames to `path`, at half size."""
    parse_choice(path.suffix.lower(), [".gif"], "a GIF's extension")
    if not importlib.util.find_spec("PIL"):
        raise UserError("GIFs require Pillow: pip install pillow")
    from PIL import Image

    game = scene.game
    stride = math.ceil(game.world.fps / GIF_FPS)  # game frames per image
    snapshots = []
    while game.is_running(max_frames):
        game.run_until_frame(min(max_frames, game.frame + stride))
        snapshots.append(copy_scene(scene))
        del snapshots[GIF_IMAGES_PER_END:-GIF_IMAGES_PER_END]  # empty until there are too many
    images: list[Any] = []
    for surface in map(render_scene, snapshots):
        pixels = pygame.image.tobytes(surface, "RGB")
        images.append(Image.frombytes("RGB", surface.size, pixels).reduce(2))

    # All images share one palette, so that colors do not flicker and only differences are stored.
    palette = Image.fromarray(np.vstack(images[::30])).quantize(255, Image.Quantize.FASTOCTREE)
    images = [image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images]
    delays = [round(1000 * stride / game.world.fps, -1)] * len(images)  # in multiples of 10 ms
    delays[-1] = 1500
    gif = io.BytesIO()
    images[0].save(gif, "GIF", save_all=True, append_images=images[1:], duration=delays, loop=0)
    write_file(path, gif.getvalue())


def replay(
    controllers: dict[str, Controller],
    course: Course | str | None = None,
    seed: int = 0,
    frames: int = TEST_FRAMES,
    gif: Path | str | None = None,
    collide: Callable[[World, Bird, Pipe], bool] = has_box_collision,
    diagrams: Sequence[Diagram] = (),
) -> None:
    """Run the named `controllers` on one level, in a window or to `gif`, and print each result.
    `course` defaults to the one on which the first trained policy was trained."""
    course = course or get_training_course(*controllers.values()) or "article"
    game = Game(course, seed, controllers.values(), collide)
    scene = Scene(game, list(controllers), "", diagrams)
    if gif is not None:
        save_gif(scene, frames, parse_path(gif))
    else:
        with contextlib.closing(Window(render_scene(scene).size)) as window:
            window.show_episode(scene, frames)
            if window.is_open:
                game.run_until_frame(frames)  # finish a skipped episode without rendering
                window.show_image(render_scene(scene), fps=1)  # show the last frame for 1 s
    for name, bird in zip(controllers, game.birds, strict=True):
        print(f"{name}: {describe_episode_end(bird, game)}")


# ── 12. Commands and files ────────────────────────────────────────────────────────────────────────
#
# Shared by the three programs: argument parsing, one-line errors, and atomic file writes.
# In a message, `{value!r:.40}` escapes any control characters of a value, and truncates it.

MAX_FRAMES = 1_000_000
MAX_GENERATIONS = 100_000
MAX_SEED = 2**63 - 1
RUNS_DIRECTORY = Path("runs")


class UserError(ValueError, argparse.ArgumentTypeError):
    """An error that the user can correct. Commands print it as one line, without a traceback."""


def print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def parse_number(value: Any, kind: type, name: str, low: float = -3e38, high: float = 3e38) -> Any:
    """Convert `value` to `kind`, int or float, from `low` to `high` (default: float32's range)."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = kind(value)
        is_lossless = float(number) == float(value)  # False for int(2.5)
        if low <= number <= high and is_lossless and not isinstance(value, bool):
            return number
    expected = "an integer" if kind is int else "a number"
    raise UserError(f"{name} must be {expected} from {low:,} to {high:,}, not {value!r:.40}")


def parse_choice(value: Any, choices: Collection[Any], name: str) -> Any:
    if value not in choices:
        raise UserError(f"{name} must be {' or '.join(map(repr, choices)):.200}, not {value!r:.40}")
    return value


def parse_list(value: Any, name: str, length: int | None = None) -> list[Any]:
    """Reject other types: a str or a dict is also iterable, and would be misinterpreted."""
    if not isinstance(value, list):
        raise UserError(f"{name} must be a list, not {value!r:.40}")
    if length and len(value) != length:
        raise UserError(f"{name} must have {length} entries, not {len(value)}")
    return value


def parse_path(value: Path | str) -> Path:
    """Expand a leading ~, which a shell leaves in `--out=~/run`. A Path is already parsed."""
    if value == "":
        raise UserError("the path is empty; expected a file or directory name")
    return value if isinstance(value, Path) else Path(os.path.expanduser(value))


# Such a parser raises its errors, for `wrap_command`, and rejects an abbreviation such as --gen.
make_parser: Any = partial(
    argparse.ArgumentParser,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
    exit_on_error=False,
)


# For `add_argument(type=...)`. Its default range is that of a seed.
parse_integer = partial(parse_number, kind=int, name="the value", low=0, high=MAX_SEED)


def add_course_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--world", help="the physics: neatbird (default) or gravity")
    parser.add_argument("--course", choices=COURSES, help="default: the world's first course")


def select_course(arguments: argparse.Namespace) -> Course:
    """Return the first course that matches both --world and --course."""
    for name, course in COURSES.items():
        if arguments.world in (None, course.world.name) and arguments.course in (None, name):
            return course
    raise UserError(f"--world {arguments.world!r} is unknown, or does not have that --course")


@contextlib.contextmanager
def wrap_command() -> Iterator[None]:
    """Decorate a `main`, so that it selects a device and prints an expected error as one line."""
    previous_platforms = jax.config.jax_platforms
    gc.freeze()  # otherwise the garbage collector repeatedly scans all of JAX's objects
    try:
        if not hasattr(sys, "ps1"):  # a notebook or a prompt selects its own device
            select_device()
        yield
    except (UserError, OSError, UnicodeError, argparse.ArgumentError, pygame.error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:  # file writes are atomic, so there is nothing to clean up
        sys.exit(130)
    finally:
        gc.unfreeze()
        jax.config.update("jax_platforms", previous_platforms)


def select_device() -> None:
    jax.config.update("jax_platforms", os.getenv("JAX_PLATFORMS", "cpu"))
    try:
        jax.devices()
    except (RuntimeError, AssertionError):
        raise UserError("JAX_PLATFORMS names an unavailable device; cpu always works") from None


def format_command_line(flags: str, path: Path) -> str:
    """Return a shell command that runs this program with `flags`, and then `path`."""
    # "./" keeps a relative path from being read as a flag, or as the home directory.
    tokens = [sys.argv[0], *flags.split(), os.path.join(os.curdir, path)]
    if sys.argv[0].endswith(".py"):
        tokens.insert(0, sys.executable)  # "python" may be another one, as it is after `uv run`
    return subprocess.list2cmdline(tokens) if os.name == "nt" else shlex.join(tokens)


def read_json[T](path: Path, parse: Callable[[Any], T], max_bytes: float = 100_000_000) -> T:
    """Apply `parse` to the JSON in `path`. Invalid content raises a UserError that names `path`."""
    try:
        parse_number(path.stat().st_size, int, "the file's size in bytes", 0, max_bytes)
        return parse(json.loads(path.read_bytes()))  # given bytes, json handles BOMs and UTF-16
    except UserError as error:
        message = str(error)
    except KeyError as error:
        message = f"required key {error!s:.40} is missing"
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        message = f"empty, truncated or invalid content: {error!s:.200}"
    raise UserError(f"{str(path)!r}: {message}")


def rename_file(source: Path, destination: Path) -> None:
    """On Windows, a rename fails while a virus scanner has the file open, so retry for 1 s."""
    for _ in range(10):
        with contextlib.suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.1)
    os.replace(source, destination)


def write_file(path: Path, content: str | bytes, required: bool = True) -> None:
    """Write a temporary file and rename it to `path`. This is *atomic*: a killed process leaves
    either the old content or the new. It replaces a link, and never changes the link's target.
    A failure raises if `required`, and otherwise warns."""
    temporary_path = path.parent / f".{path.name}.tmp"
    try:
        temporary_path.unlink(missing_ok=True)  # a killed process may have left one
        with temporary_path.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        rename_file(temporary_path, path)
    except OSError as error:  # a full disk, or on Windows a CSV file that is open in a spreadsheet
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        message = f"cannot write {str(path)!r} ({error.strerror})"
        if required:
            raise UserError(message) from error
        print_warning(f"{message}. The run continues.")


def remove_link(path: Path) -> Path:
    """Delete `path` if it is a symbolic link, which could lead into another run. Return `path`."""
    if path.is_symlink():
        path.unlink()
    return path


def create_run_directory(trainer: str) -> Path:
    """Create runs/`trainer`-N, for the smallest N from 1 that is unused."""
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    run_number = 1
    while True:
        directory = RUNS_DIRECTORY / f"{trainer}-{run_number}"
        with contextlib.suppress(FileExistsError):  # possibly created by a concurrent run
            directory.mkdir()
            return directory
        run_number += 1


@contextlib.contextmanager
def lock_run_directory(directory: Path, is_new_run: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The OS releases it on any exit of the process."""
    directory.mkdir(parents=True, exist_ok=True)
    with remove_link(directory / ".lock").open("ab") as file:
        try:
            if sys.platform == "win32":
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"another process is training in {directory}: stop it first") from None
        except OSError as error:  # some cluster file systems do not support locks
            print_warning(f"{directory} cannot be locked ({error.strerror})")
        run_files = {"checkpoint.json", "best_genome.json", "history.csv", "champions"}
        if is_new_run and run_files & set(os.listdir(directory)):
            raise UserError(
                f"{directory} already contains a run: choose another --out, "
                "or continue a NEAT run with --resume"
            )
        print(f"Training on {jax.devices()[0].device_kind}, saving to {directory}", flush=True)
        yield


def save_history(
    directory: Path, history: Sequence[Mapping[str, Any]], **charts: list[str]
) -> None:
    """Write history.csv, and curve.svg with one chart per entry of `charts`: title=columns."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, fieldnames=history[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    write_file(directory / "history.csv", buffer.getvalue(), required=False)
    generations = [row["generation"] for row in history]
    elements: list[str] = []
    y = 40
    for title, names in charts.items():
        curves = {name: [row[name] for row in history] for name in names}
        title += " by generation"
        elements += generate_chart_elements(title, generations, curves, y, height=185)
        y += 260
    write_file(directory / "curve.svg", format_svg(800, y - 40, elements), required=False)


def evaluate_on_test_set(policy: Policy, params: Any, course: Course, directory: Path) -> None:
    seeds = [*TEST_SEEDS, *EXTENDED_TEST_SEEDS]  # one call for both sets, so one compilation
    results = evaluate(policy, params, course, seeds)
    report = build_report(results[: len(TEST_SEEDS)], course, TEST_FRAMES)
    write_file(directory / "exam.json", json.dumps(report, indent=1))
    print(format_report(report, TEST_FRAMES))

    scores = [result.pipes_cleared for result in results[len(TEST_SEEDS) :]]
    standard_error = np.std(scores, ddof=1) / math.sqrt(len(scores))
    print(
        f"On {len(scores):,} more levels, from {EXTENDED_TEST_SEEDS.start:,}: "
        f"{fmean(scores):.1f} +- {standard_error:.1f} (standard error)"
    )


# ── 13. Interactive play ──────────────────────────────────────────────────────────────────────────


def play_episode(window: Window, course: Course, seed: int, best_score: int) -> int:
    keys: list[int] = []
    game = Game(course, seed, [lambda observation: pygame.K_SPACE in keys])
    while window.is_open and game.get_alive_birds() and pygame.K_r not in keys:
        if game.frame > 0 or pygame.K_SPACE in keys:  # the episode starts at the first flap
            game.step()
        image = render_game(game, [get_bird_color(0)])
        draw_text(image, f"best: {best_score}", 56)
        draw_text(image, "space or click: flap    R: restart    Esc: quit", 26, bottom=image.height)
        fps = course.world.fps if game.get_alive_birds() else 1  # show the death frame for 1 s
        keys = window.show_image(image, fps)
    return game.birds[0].score


@wrap_command()
def main() -> None:
    parser = make_parser(description="Play Flappy Bird: space or a click flaps, and Esc quits.")
    parser.add_argument("--seed", type=parse_integer, help="the level (default: a random one)")
    add_course_flags(parser)
    arguments = parser.parse_args()
    course = select_course(arguments)
    best_score = 0
    with contextlib.closing(Window((course.world.width, course.world.height))) as window:
        while window.is_open:
            seed = random.randrange(TEST_SEEDS.start) if arguments.seed is None else arguments.seed
            best_score = max(best_score, play_episode(window, course, seed, best_score))
    print(f"Best score: {best_score}")


if __name__ == "__main__":
    main()
