"""The Flappy Bird environment, and the other code that is not a learning algorithm.

Play it with `python game.py`. It implements one set of rules twice: as a readable reference engine,
and as a JAX environment, which simulates thousands of birds in parallel.

    1. Worlds             constants and physics
    2. Courses            level generation from a seed
    3. Reference engine   the rules, with one object per bird and pipe
    4. JAX environment    the same rules as `reset` and `step`, for training
    5. Rollouts           a policy on many levels, and many policies at once
    6. Evaluation         the held-out test set

The trainers also call `compile_function` (`jax.jit`), `PopulationFunction` (a compiled `jax.vmap`),
`compare_engines` and `require_condition` (raises an error). You can skip their code, and the rest:

    7. Compilation    8. Consistency checks    9. Perfect play    10. Rendering
    11. Windows and GIFs    12. Commands and files    13. Interactive play

This module is independent of the network type. It runs a *policy*: a function from parameters (any
arrays) and one `Observation` to one number, the *logit*. The bird flaps if the logit is above 0.
An *episode* is one bird's run on one level, until it dies or reaches a frame limit.
"""

import argparse
import colorsys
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
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, NoReturn, Self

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
GRAVITY = 15  # this and the next three are in tenths, for `compute_arc_displacement`
LIFT = 105
TERMINAL_SPEED = 160
EXTRA_RISE = 20
MAX_FALL_FRAMES = 200  # far more than a falling bird takes to leave the bounds


@dataclass(frozen=True, eq=False)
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
            values = np.array([self.displacement(t, flapped) for t in range(1, MAX_FALL_FRAMES)])
        is_integer = np.issubdtype(values.dtype, np.integer)
        message = f"in world {self.name}, displacement must be an int in tenths of a pixel"
        require_condition(is_integer, f"{message}, not {values.dtype}")
        return values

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
    last_index = get_current_pipe(world, max_frames).index + 1  # the next pipe is also observed
    return last_index + 1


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
        """Yield the infinite level for `seed`.

        >>> next(COURSES["article"].generate_level(0))
        (157, 228)
        """
        rng = random.Random(int(seed))
        for top, gap in self.generator(rng):
            yield int(top), int(gap)
        raise ValueError(
            f"the generator of course {self.name} is exhausted for seed {seed}; "
            "expected an infinite sequence of gaps"
        )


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
    """Look up `course` if it is a name, and validate it. Both engines call this first."""
    if isinstance(course, str):
        names = ", ".join(COURSES)
        require_condition(course in COURSES, f"course {course!r:.40} is not one of {names}")
        course = COURSES[course]
    check_world(course.world)
    check_course(course)
    return course


# ── 3. The reference engine ───────────────────────────────────────────────────────────────────────
#
# `Game.step` defines the rules, in order: move, observe, act, move pipes, collide, score, check
# bounds. Interactive play and all rendering use this engine. A rule change must be made in three
# functions: `Game.step`, `step` (section 4), used in training, and `search_perfect_play` (9).


class Observation(NamedTuple):
    """The state visible to a policy, in pixels. Each policy computes its own inputs from it."""

    y: Numeric  # the top of the bird's bounding box
    speed: Numeric  # the latest displacement; negative when rising
    top: Numeric  # with `gap`, the gap of the current pipe: the first one not yet passed
    gap: Numeric
    distance: Numeric  # from the bird's left edge to that pipe's left edge
    next_top: Numeric  # with `next_gap`, the gap of the following pipe
    next_gap: Numeric


type Controller = Callable[[Observation], bool]  # returns the action: True to flap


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
        course = find_course(course)
        self.course = course
        self.world = course.world
        self.seed = seed
        self.collide = collide
        self.frame = 0
        self.birds = [Bird(controller, self.world.start_y * TENTHS) for controller in controllers]
        self.level = course.generate_level(seed)
        top, gap = next(self.level)
        self.pipes = [Pipe(self.world.first_pipe, top, gap)]
        self.recycle_pipes()

    def recycle_pipes(self) -> None:
        """Remove the pipe that has left the screen, and keep two beyond the right edge."""
        if self.pipes[0].left + self.world.pipe_width < 0:
            self.pipes.pop(0)
        while self.pipes[-1].left < self.world.width + self.world.pipe_spacing:
            left = self.pipes[-1].left + self.world.pipe_spacing
            top, gap = next(self.level)
            self.pipes.append(Pipe(left, top, gap))

    def get_alive_birds(self) -> list[Bird]:
        return [bird for bird in self.birds if bird.death_frame is None]

    def is_running(self, max_frames: int) -> bool:
        return self.frame < max_frames and len(self.get_alive_birds()) > 0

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
        if bird.controller(bird.observation):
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
    world: World = field(metadata={"static": True})  # *static*: a constant of the compiled code
    max_frames: int = field(metadata={"static": True})


class PipeState(NamedTuple):
    index: Any  # of the current pipe: the first that is not entirely behind the bird
    left: Array  # its left edge
    top: Array  # these four are those of an Observation
    gap: Array
    next_top: Array
    next_gap: Array


class EnvState(NamedTuple):
    """The state after `frame` frames. Once `done`, only `pipes` changes: they keep moving, so that
    environments can share their position (see `reset_envs`)."""

    y: Array  # y, t, flapped and score are those of a Bird
    t: Array
    flapped: Array
    score: Array
    frame: Array  # for a dead bird, its death frame
    alive: Array
    done: Array  # True after a death, or at the frame limit, where `alive` is still True
    episode_return: Array  # the *return*: the sum of the rewards so far
    pipes: PipeState


def make_levels(course: Course | str, seeds: Sequence[int], max_frames: int) -> Level:
    """Generate one level per seed, with every pipe that is observable within `max_frames`."""
    course = find_course(course)
    max_frames = parse_number(max_frames, int, "max_frames", 0, 2**31 - 1)
    pipe_count = count_observable_pipes(course.world, max_frames)
    tops = np.zeros((len(seeds), pipe_count), np.int32)
    gaps = np.zeros_like(tops)
    for level_index, seed in enumerate(seeds):
        pipes = list(itertools.islice(course.generate_level(seed), pipe_count))  # a finite prefix
        tops[level_index] = [top for top, gap in pipes]
        gaps[level_index] = [gap for top, gap in pipes]
    return Level(tops, gaps, course.world, max_frames)


def reset(level: Level) -> tuple[Observation, EnvState]:
    """Start an episode."""
    state = make_initial_state(level)
    return get_observation(level, state), state


def make_initial_state(level: Level) -> EnvState:
    """Return the initial state of one level, or of each of many levels."""
    shape = level.top.shape[:-1]  # () or [levels]
    pipes = PipeState(
        index=np.zeros(shape, np.int32),
        left=np.full(shape, level.world.first_pipe, np.int32),
        top=level.top[..., 0],
        gap=level.gap[..., 0],
        next_top=level.top[..., 1],
        next_gap=level.gap[..., 1],
    )
    return EnvState(
        y=np.full(shape, level.world.start_y * TENTHS, np.int32),
        t=np.zeros(shape, np.int32),
        flapped=np.full(shape, False),
        score=np.zeros(shape, np.int32),
        frame=np.zeros(shape, np.int32),
        alive=np.full(shape, True),
        done=np.full(shape, level.max_frames == 0),
        episode_return=np.zeros(shape, np.float32),
        pipes=pipes,
    )


def step(level: Level, state: EnvState, action: Any) -> tuple[Observation, EnvState, Array, Array]:
    """Run one frame, in which the bird flaps if `action` is true. Return the next observation, the
    next state, the reward and `done`. After `done`, the reward is 0 and `done` stays True."""
    world = level.world

    # Move, and then act. So `action` first changes y on the next frame.
    t = state.t + 1
    y = state.y + world.displacement(t, state.flapped)
    flap = jnp.asarray(action, bool)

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

    The trainers call this through `PopulationFunction(function)`, which compiles it (section 7).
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
    if course is None:
        course = get_training_course(params, policy) or "article"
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
    survivors = [result for result in results if result.death_frame is None]
    percentiles = np.percentile(scores, [10, 50, 90])
    p10, median, p90 = percentiles.round(6).tolist()
    return {
        "mean": sum(scores) / len(scores),
        "median": median,
        "p10": p10,
        "p90": p90,
        "minimum": min(scores),
        "survival": len(survivors) / len(results),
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

XLA_BACKEND_OPTIONS = [
    "xla_cpu_small_while_loop_byte_threshold=1000000000",  # compile each loop to one CPU routine
    "xla_cpu_disable_loop_unrolling=true",  # reduces that routine's compilation time
]
XLA_FLAGS = [
    "--xla_backend_extra_options=" + ",".join(XLA_BACKEND_OPTIONS),
    "--xla_cpu_prefer_vector_width=512",  # use the CPU's widest vector instructions
]


def configure_xla() -> None:
    """Set the environment variables that XLA, JAX's compiler, reads on its first use."""
    # With one core, its thread pool would have one thread, which can round differently.
    os.environ.setdefault("PJRT_NPROC", str(THREAD_COUNT))
    # By default, the first process takes 75% of a GPU's memory, and a second one fails.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    user_flags = os.environ.get("XLA_FLAGS", "").strip()
    if user_flags and not user_flags.startswith("-"):  # XLA then reads its flags from that file
        if not os.path.isfile(user_flags):
            return  # XLA reports this
        user_flags = Path(user_flags).read_text()
    os.environ["XLA_FLAGS"] = " ".join([*XLA_FLAGS, user_flags])  # later flags take precedence


configure_xla()


def is_gpu_backend() -> bool:
    return jax.default_backend() != "cpu"


def get_device_memory() -> int | None:
    """Return the bytes that JAX may allocate on a GPU, or None on a CPU."""
    statistics = jax.devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit")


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


def map_chunk[T](function: Callable[..., T], chunk: Any, *shared: Any) -> T:
    if count_members(chunk) > 1:
        return map_population(function, chunk, *shared)
    # For one member, a loop is equivalent to `vmap`, and compiles faster.
    return lax.map(lambda params: function(params, *shared), chunk)


def count_members(population: Any) -> int:
    return len(jax.tree.leaves(population)[0])


class PopulationFunction[T]:
    """A compiled `map_population(function, ...)`, for populations of up to `max_size`.

    Every chunk has the same size, because each new array shape triggers a compilation. On a CPU it
    is `cpu_chunk_size` for any core count, because chunks of other sizes may round differently.

    >>> add_to_population = PopulationFunction(jnp.add, max_size=3, cpu_chunk_size=2)
    >>> add_to_population(np.array([1, 2, 3]), 10).tolist()
    [11, 12, 13]
    """

    def __init__(self, function: Callable[..., T], max_size: int, cpu_chunk_size: int) -> None:
        self.max_size = max_size
        self.chunk_size = max_size if is_gpu_backend() else cpu_chunk_size
        self.map_chunk = partial(map_chunk, function)
        self.run_chunk = compile_function(self.map_chunk)

    def __call__(self, population: Any, *shared: Any) -> T:
        size = count_members(population)
        chunk_count = math.ceil(size / self.chunk_size)
        indices = np.arange(chunk_count * self.chunk_size).clip(max=size - 1)  # padded by repeats
        with jax.enable_x64(False):
            shared = jax.device_put(shared)  # once for all chunks

        def run_chunk(chunk_indices: Array) -> T:
            return jax.device_get(self.run_chunk(index_tree(population, chunk_indices), *shared))

        with ThreadPoolExecutor(THREAD_COUNT) as pool:  # compiled code runs in parallel threads
            results = pool.map(run_chunk, indices.reshape(chunk_count, self.chunk_size))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:size], *results)

    def measure_memory(self, member: Any, *shared: Any) -> int:
        """Compile for a population of trees like `member`, and return the bytes that a call needs,
        by XLA's own analysis. Only the arguments' shapes and types matter."""
        chunk = broadcast_tree(member, self.chunk_size)
        with jax.enable_x64(False):
            program = jax.jit(self.map_chunk).lower(chunk, *shared).compile()
        analysis: Any = program.memory_analysis()
        chunk_count = math.ceil(self.max_size / self.chunk_size)
        working_bytes = analysis.temp_size_in_bytes * min(chunk_count, THREAD_COUNT)
        input_bytes = count_bytes(chunk) * chunk_count + count_bytes(shared)
        output_bytes = analysis.output_size_in_bytes * chunk_count
        return working_bytes + 2 * (input_bytes + output_bytes)  # in NumPy, and on the device


def broadcast_tree[T](tree: T, *counts: int) -> T:
    """Repeat each array in `tree` along new leading axes of sizes `counts`, without copying."""

    def broadcast_array(array: Array) -> Array:
        return np.broadcast_to(array, counts + np.shape(array))

    return jax.tree.map(broadcast_array, tree)


def count_bytes(tree: Any) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(tree))


# ── 8. Consistency checks ─────────────────────────────────────────────────────────────────────────
#
# Readers are expected to edit this file. An inconsistent edit rarely raises an exception: episodes
# still run, but their scores are wrong. These checks detect the common inconsistencies.

COMPARISON_SEEDS = range(4)  # the levels on which the two engines are compared
# Logit offsets, one for each way to end: at the floor, in a lower pipe, at a narrow gap or the
# frame limit, in an upper pipe, and at the ceiling.
COMPARISON_OFFSETS = (-10_000, -40, 0, 100, 10_000)


def check_world(world: World) -> None:
    """Raise UserError, naming the field to change, if the fields of `world` are inconsistent."""

    def check_range(name: str, low: int, high: int, reason: str) -> None:
        value = getattr(world, name)
        message = f"in world {world.name}, {name} must be from {low} to {high}, not {value}"
        require_condition(low <= value <= high, f"{message}, so that {reason}")

    is_valid_speed = isinstance(PIPE_SPEED, int) and PIPE_SPEED > 0
    require_condition(is_valid_speed, f"PIPE_SPEED must be an int above 0, not {PIPE_SPEED!r}")
    world.compute_displacements(flapped=True)  # called only to check that they are integers

    bird_left = world.bird_x
    bird_right = world.bird_x + world.bird_width
    max_x = 100_000
    min_score_line = bird_left - world.pipe_width
    check_range("score_line", min_score_line, bird_right, "a pipe scores while beside the bird")
    check_range("first_pipe", bird_right, max_x, "the first pipe starts ahead of the bird")
    min_spacing = world.pipe_width + world.bird_width + PIPE_SPEED
    check_range("pipe_spacing", min_spacing, max_x, "the bird overlaps at most one pipe")

    check_range("ground", 0, world.height, "the ground is on the screen")
    min_floor = world.ground - 2 * world.bird_height
    max_floor = world.ground - world.bird_height // 2
    check_range("floor", min_floor, max_floor, "the bird dies where the ground is drawn")
    check_range("start_y", world.ceiling, world.floor - 1, "the bird starts in bounds")


def check_course(course: Course) -> None:
    pipe_count = count_observable_pipes(course.world, TEST_FRAMES)
    first_level = list(itertools.islice(course.generate_level(0), pipe_count))
    second_level = list(itertools.islice(course.generate_level(0), pipe_count))
    require_condition(
        first_level == second_level,
        f"course {course.name} generates two different levels from seed 0; "
        "expected its generator to draw random numbers only from `rng`",
    )


def find_engine_mismatch(
    course: Course, seed: int, final_state: EnvState, trajectory: Transition
) -> str | None:
    """Play back one JAX episode in the reference engine, and describe the first mismatch."""
    game = Game(course, seed, [make_playback_controller(trajectory.action)])
    (bird,) = game.birds
    jax_observations = np.column_stack(trajectory.observation).tolist()  # [frames, fields]
    while game.is_running(max_frames=final_state.frame.item()):
        game.step()
        jax_observation = jax_observations[game.frame - 1]
        fields = zip(Observation._fields, bird.observation, jax_observation, strict=True)
        for name, reference_value, jax_value in fields:
            if abs(reference_value - jax_value) > 0.01:
                values = f"{reference_value:g} in `Game.step` and {jax_value:g} in `step`"
                return f"on frame {game.frame}, {name} is {values}"
    is_alive = bird.death_frame is None
    if game.frame != final_state.frame or is_alive != final_state.alive:
        return f"on frame {game.frame}, the bird dies in only one engine"
    if bird.score != final_state.score:
        return f"score is {bird.score} in `Game.step` and {final_state.score} in `step`"
    return None


def compare_engines(course: Course) -> None:
    """Warn if a rule was changed in only one engine. Each trainer calls this once."""

    def compute_threshold_logit(_: None, observation: Observation) -> Numeric:
        bird_bottom = observation.y + course.world.bird_height
        clearance_below = observation.top + observation.gap - bird_bottom
        return 16 - clearance_below

    @compile_function
    def run_policy(levels: Level, noise: Array) -> tuple[EnvState, Transition]:
        states = make_initial_state(levels)
        return collect_trajectory(compute_threshold_logit, None, levels, states, noise)

    seeds = np.repeat(COMPARISON_SEEDS, len(COMPARISON_OFFSETS)).tolist()
    noise = np.tile(COMPARISON_OFFSETS, (TEST_FRAMES, len(COMPARISON_SEEDS)))  # [frames, envs]
    episodes = run_policy(make_levels(course, seeds, TEST_FRAMES), noise)
    for env_index, seed in enumerate(seeds):
        final_state, trajectory = index_tree(episodes, np.s_[..., env_index])  # on the last axis
        mismatch = find_engine_mismatch(course, seed, final_state, trajectory)
        if mismatch:
            message = "`Game.step` and `step` disagree, so replays will not match the scores"
            print_warning(f"{message}. On level {seed}, {mismatch}.")
            return


# ── 9. Perfect play ───────────────────────────────────────────────────────────────────────────────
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


INITIAL_JUMP_STATE = JumpState(0, flapped=False)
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
    displacement = world.displacement(jump_state.t + 1, jump_state.flapped)
    next_displacement = world.displacement(jump_state.t + 2, jump_state.flapped)
    if displacement > 0 and next_displacement == displacement:
        return jump_state
    return JumpState(jump_state.t + 1, jump_state.flapped)


def advance_reachable_states(
    world: World, reachable: ReachableStates, safe_mask: Array, resolution: int
) -> ReachableStates:
    """Move every state in `reachable`, keep those in `safe_mask`, and apply both actions."""
    next_reachable: ReachableStates = {JUST_FLAPPED: np.zeros_like(safe_mask)}
    for jump_state, bitset in reachable.items():
        displacement = int(world.displacement(jump_state.t + 1, jump_state.flapped))
        shifted = shift_rows(bitset, displacement // resolution)
        shifted &= safe_mask
        if shifted.max() == 0:  # the set is empty
            continue
        next_reachable[JUST_FLAPPED] |= shifted
        state_without_flap = get_next_jump_state(world, jump_state)
        if state_without_flap in next_reachable:
            next_reachable[state_without_flap] |= shifted
        else:
            next_reachable[state_without_flap] = shifted
    return next_reachable


def search_perfect_play(levels: Level) -> Array:
    """Return the latest possible death frame, [envs], or `max_frames + 1` if a bird can survive."""
    world = levels.world
    env_count = len(levels.top)
    resolution = math.gcd(
        world.compute_y_resolution(flapped=False), world.compute_y_resolution(flapped=True)
    )
    y_values = np.arange(world.ceiling * TENTHS, world.floor * TENTHS, resolution)
    y = y_values[:, None]  # [y values, 1], to broadcast across environments

    def pack_bitset(mask: Array) -> Array:
        return np.packbits(np.broadcast_to(mask, (len(y_values), env_count)), axis=1)

    @lru_cache(maxsize=1)  # a bird is beside the same pipe for many frames
    def compute_gap_mask(pipe_index: int) -> Array:
        tops = levels.top[:, pipe_index]
        gaps = levels.gap[:, pipe_index]
        return pack_bitset(world.is_inside_gap(y, tops, gaps))

    bounds_mask = pack_bitset(world.is_in_bounds(y))
    reachable = {INITIAL_JUMP_STATE: pack_bitset(y == world.start_y * TENTHS)}
    death_frame = np.ones(env_count, int)
    for frame in range(1, levels.max_frames + 1):
        pipe = get_current_pipe(world, frame)
        is_beside_pipe = world.is_beside_pipe(pipe.left - PIPE_SPEED)
        safe_mask = compute_gap_mask(pipe.index) if is_beside_pipe else bounds_mask
        reachable = advance_reachable_states(world, reachable, safe_mask, resolution)
        # Every surviving bird can flap, so the set for JUST_FLAPPED contains every reachable y.
        packed_alive = np.bitwise_or.reduce(reachable[JUST_FLAPPED])  # [envs / 8]
        alive = np.unpackbits(packed_alive, count=env_count).astype(bool)
        if not alive.any():
            break
        death_frame[alive] = frame + 1  # a lower bound
    return death_frame


def compute_score_at_frame(world: World, frame: int) -> int:
    """Return the score of a bird that is alive at the end of `frame`."""
    first_left = world.first_pipe - PIPE_SPEED * frame
    distance_past_line = world.score_line - first_left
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
        perfect_death_frames = search_perfect_play(levels).tolist()
        for env_index, seed in enumerate(seed_batch):
            perfect_death_frame = perfect_death_frames[env_index]
            if perfect_death_frame > max_frames:
                perfect = EpisodeResult(seed, compute_score_at_frame(world, max_frames), None)
            else:
                score = compute_score_at_frame(world, perfect_death_frame - 1)
                perfect = EpisodeResult(seed, score, perfect_death_frame)
            death_pipe_index = get_current_pipe(world, death_frames[seed]).index
            avoidable = get_current_pipe(world, perfect_death_frame).index > death_pipe_index
            yield DeathAnalysis(perfect, avoidable, int(levels.gap[env_index, death_pipe_index]))


class EvaluationReport(NamedTuple):
    data: dict[str, Any]  # for JSON output
    table: str  # for text output


def build_report(results: list[EpisodeResult], course: Course, max_frames: int) -> EvaluationReport:
    """Compare `results` with perfect play on the same levels."""
    deaths = list(analyze_deaths(results, course, max_frames))
    survivors = [result for result in results if result.death_frame is None]
    policy_summary = summarise(results)
    perfect_summary = summarise(survivors + [death.perfect for death in deaths])
    avoidable_gaps = sorted(death.gap for death in deaths if death.avoidable)

    summary = dict(policy_summary)
    for name, value in perfect_summary.items():
        summary[f"perfect_{name}"] = value
    data = {
        "course": course.name,
        "results": [result._asdict() for result in results],
        "summary": summary,
        "avoidable_gaps": avoidable_gaps,
    }
    seed_range = f"{results[0].seed:,} to {results[-1].seed:,}"
    lines = [
        f"Pipes on {course.name} levels {seed_range}, {max_frames:,} frames each",
        format_table_row("", policy_summary.keys()),
        format_table_row("this policy", format_summary_cells(policy_summary)),
        format_table_row("perfect play", format_summary_cells(perfect_summary)),
        format_death_counts(len(deaths), avoidable_gaps),
    ]
    return EvaluationReport(data, "\n".join(lines))


def format_table_row(label: str, cells: Iterable[str]) -> str:
    return label.ljust(14) + "".join(cell.rjust(10) for cell in cells)


def format_summary_cells(summary: dict[str, float]) -> list[str]:
    score_cells = [f"{value:.1f}" for name, value in summary.items() if name != "survival"]
    return [*score_cells, f"{summary['survival']:.0%}"]


def format_death_counts(death_count: int, avoidable_gaps: list[int]) -> str:
    avoidable_count = len(avoidable_gaps)
    unavoidable_count = death_count - avoidable_count
    line = f"Deaths: {unavoidable_count:,} unavoidable and {avoidable_count:,} avoidable"
    if avoidable_gaps:
        line += f", at gaps of {min(avoidable_gaps)} to {max(avoidable_gaps)} px"
        line += f" (median {np.median(avoidable_gaps):g})"
    return line


def describe_episode_end(bird: Bird, game: Game) -> str:
    frame = bird.death_frame
    if frame is None:
        return f"{bird.score} pipes, alive at frame {game.frame}"
    result = EpisodeResult(game.seed, bird.score, frame)
    death = next(analyze_deaths([result], game.course, frame))
    pipe_number = get_current_pipe(game.world, frame).index + 1  # 1-based, for display
    location = f"pipe {pipe_number}, a gap of {death.gap} px"
    is_in_bounds = game.world.is_in_bounds(bird.y)
    cause = f"hit {location}" if is_in_bounds else f"out of bounds before {location}"
    comparison = "perfect play passes it" if death.avoidable else "perfect play gets no further"
    return f"{bird.score} pipes, died on frame {frame}: {cause}; {comparison}"


# ── 10. Rendering ─────────────────────────────────────────────────────────────────────────────────
#
# Rendering reads a Game and never modifies it. Pygame can draw on a Surface, an in-memory image,
# without a display, so windows and GIFs show identical images.

SOURCE_DIRECTORY = Path(__file__).resolve().parent
ASSETS = SOURCE_DIRECTORY / "neatbird_assets"  # the directory in a pip installation
if not ASSETS.is_dir():
    ASSETS = SOURCE_DIRECTORY / "assets"
DARK_COLOR = "#1d2b3a"
WING_SPRITE_CYCLE = (1, 0, 1, 2)  # sprite indices: wing level, up, level, down

type Point = tuple[float, float]


def get_bird_color(color_index: int) -> str:
    """Consecutive hues differ by the golden angle, so they never repeat. Index 0 is yellow."""
    hue = 0.13 + 0.382 * color_index
    saturations = (0.75, 0.55, 0.35)
    red, green, blue = colorsys.hsv_to_rgb(hue, saturations[color_index % 3], 255)
    return f"#{round(red):02x}{round(green):02x}{round(blue):02x}"


@cache
def load_sprite(name: str, width: int, height: int, opaque: bool = False) -> pygame.Surface:
    """Load and scale the image `name` from ASSETS. An `opaque` sprite draws many times faster."""
    source = pygame.image.load(ASSETS / f"{name}.png")
    flags = 0 if opaque else pygame.SRCALPHA
    image = pygame.Surface(source.get_size(), flags, 32)  # scaling needs 32 bits; a PNG may have 8
    image.blit(source, (0, 0))
    return pygame.transform.smoothscale(image, (width, height))


@cache
def render_bird_sprite(world: World, wing_index: int, angle: int, color: str) -> pygame.Surface:
    """Tint the pure gray pixels (the feathers) with `color`, and rotate by `angle` degrees."""
    scale = 4  # rotating at a larger scale antialiases the edges
    width = scale * world.bird_width
    height = scale * world.bird_height
    image = load_sprite(f"bird_{wing_index}", width, height).copy()
    rgb = pygame.surfarray.array3d(image)  # [width, height, 3]
    is_gray = rgb.min(axis=2) == rgb.max(axis=2)
    tint = pygame.Color(color)[:3]
    rgb[is_gray] = rgb[is_gray] / 255 * tint
    pygame.surfarray.pixels3d(image)[:] = rgb
    return pygame.transform.rotozoom(image, angle, 1 / scale)


def get_pipe_sprites(world: World, pipe: Pipe) -> list[tuple[pygame.Surface, tuple[int, int]]]:
    """Return the sprites above and below the gap of `pipe`, each with its top-left corner."""
    lower_sprite = load_sprite("pipe", world.pipe_width, world.height)
    upper_sprite = pygame.transform.flip(lower_sprite, flip_x=False, flip_y=True)
    upper_corner = (pipe.left, pipe.top - world.height)
    lower_corner = (pipe.left, pipe.top + pipe.gap)
    return [(upper_sprite, upper_corner), (lower_sprite, lower_corner)]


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
def render_text(text: str, size: int, color: str, background: str | None = None) -> pygame.Surface:
    """Text takes most of a frame's rendering time unless it is cached. The cache holds images
    instead of fonts, because `pygame.quit` invalidates every font."""
    pygame.font.init()
    font = pygame.font.Font(None, size)
    return font.render(text, antialias=True, color=color, bgcolor=background)


def draw_text(
    canvas: pygame.Surface, text: str, size: int, color: str = "white", **position: Any
) -> None:
    """Draw `text` on a dark background. `position` is a Rect attribute, such as `topleft=`."""
    label = render_text(f" {escape_text(text)} ", size, color, DARK_COLOR)
    canvas.blit(label, label.get_rect(**position))


def draw_scenery(canvas: pygame.Surface, game: Game) -> None:
    world = game.world
    sky = load_sprite("sky", max(1200, world.width), world.ground, opaque=True)
    canvas.blit(sky, (0, 0))
    for pipe in game.pipes:
        canvas.blits(get_pipe_sprites(world, pipe))
    tile = load_sprite("ground", 300, 90, opaque=True)
    scroll_offset = PIPE_SPEED * game.frame % tile.get_width()
    for x in range(-scroll_offset, world.width, tile.get_width()):
        canvas.blit(tile, (x, world.ground))


def draw_bird(canvas: pygame.Surface, game: Game, bird: Bird, color: str) -> None:
    world = game.world
    last_frame = bird.death_frame or game.frame
    speed = world.displacement(bird.t, bird.flapped) / TENTHS
    angle = np.clip(-2 * speed, -45, 25)  # in degrees; a rising bird points upward
    angle = 5 * round(angle / 5)  # quantized, to limit the number of cached sprites
    animation_step = last_frame * 12 // world.fps  # 12 sprites per second
    wing_index = WING_SPRITE_CYCLE[animation_step % len(WING_SPRITE_CYCLE)]
    image = render_bird_sprite(world, wing_index, angle, color)
    scroll_offset = PIPE_SPEED * (game.frame - last_frame)  # a dead bird scrolls with the pipes
    x = world.bird_x - scroll_offset + world.bird_width // 2
    y = bird.y // TENTHS + world.bird_height // 2
    canvas.blit(image, image.get_rect(center=(x, y)))


def draw_legend(canvas: pygame.Surface, legend: Sequence[str]) -> None:
    font_size = 32
    if len(legend) >= 8:
        font_size = max(12, 24 - len(legend) // 6)  # decreases with the line count
    line_height = render_text(" ", font_size, DARK_COLOR).get_height()
    for row, text in enumerate(legend):
        draw_text(canvas, text, font_size, get_bird_color(row), topleft=(0, row * line_height))


def render_game(
    game: Game, legend: Sequence[str] = (), color_indices: Sequence[int] = ()
) -> pygame.Surface:
    """Bird i has color index `color_indices[i]`, by default i. `legend` has one line per color."""
    world = game.world
    canvas = pygame.Surface((world.width, world.height))
    draw_scenery(canvas, game)
    for bird_index in reversed(range(len(game.birds))):  # bird 0 is drawn on top
        color_index = color_indices[bird_index] if color_indices else bird_index
        draw_bird(canvas, game, game.birds[bird_index], get_bird_color(color_index))
    draw_legend(canvas, legend)
    caption = f"{game.course.name} level {game.seed}, frame {game.frame}"
    draw_text(canvas, caption, 26, bottomleft=(0, world.height - 24))
    best_score = max(bird.score for bird in game.birds)
    draw_text(canvas, str(best_score), 84, topright=(world.width, 0))
    return canvas


# Diagrams and charts are lists of shapes, which are rendered to SVG or to a Pygame surface.


class Label(NamedTuple):
    center: Point
    text: str
    color: Any = DARK_COLOR
    size: float = 14


class Line(NamedTuple):
    points: Sequence[Point]
    color: Any
    width: float
    tooltip: str = ""  # SVG only
    dashed: bool = False
    filled: bool = False  # SVG only


type Shape = Label | Line
CHART_COLORS = [
    "#111111",
    "#1f6fd0",
    "#e8590c",
    "#2b9348",
    "#c2189b",
    "#00a5b8",
    "#8a5a2b",
    "#c9a400",
    "#7048e8",
]


def format_svg_points(points: Iterable[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def format_svg_label(label: Label) -> str:
    position = f'transform="translate({format_svg_points([label.center])})" dy="0.35em"'
    style = f'font-size="{label.size}" fill="{label.color}"'
    return f"<text {position} {style}>{html.escape(label.text)}</text>"


def format_svg_line(line: Line) -> str:
    fill = line.color if line.filled else "none"
    style = f'fill="{fill}" stroke="{line.color}" stroke-width="{line.width:.1f}"'
    if line.dashed:
        style += ' stroke-dasharray="4 7"'
    tooltip = f"<title>{html.escape(line.tooltip)}</title>"
    return f'<polyline points="{format_svg_points(line.points)}" {style}>{tooltip}</polyline>'


def render_svg(width: int, height: int, shapes: Iterable[Shape]) -> str:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" text-anchor="middle"',
        'stroke-linecap="round"><rect width="100%" height="100%" fill="white"/>',
    ]
    for shape in shapes:
        if isinstance(shape, Label):
            lines.append(format_svg_label(shape))
        else:
            lines.append(format_svg_line(shape))
    lines.append("</svg>\n")
    return "\n".join(lines)


def render_surface(width: int, height: int, shapes: Iterable[Shape]) -> pygame.Surface:
    canvas = pygame.Surface((width, height))
    canvas.fill("white")
    for shape in shapes:
        if isinstance(shape, Label):
            font_size = round(1.4 * shape.size)  # Pygame's font renders below its nominal size
            image = render_text(shape.text, font_size, shape.color)
            canvas.blit(image, image.get_rect(center=shape.center))
        elif shape.dashed:
            for start, end in split_into_dashes(shape.points):
                pygame.draw.line(canvas, shape.color, start, end, round(shape.width))
        else:
            pygame.draw.lines(canvas, shape.color, False, shape.points, round(shape.width))
            for endpoint in (shape.points[0], shape.points[-1]):
                pygame.draw.circle(canvas, shape.color, endpoint, shape.width / 2)
    return canvas


def split_into_dashes(points: Sequence[Point], length: float = 8) -> list[tuple[Point, Point]]:
    """Return the ends of each dash along the path `points`. Dashes and spaces have `length`."""
    x, y = np.transpose(points)
    step_lengths = np.hypot(np.diff(x), np.diff(y))
    distances = np.concatenate([[0], step_lengths.cumsum()])  # from the first point
    marks = np.arange(0, distances[-1], length)
    mark_x = np.interp(marks, distances, x)
    mark_y = np.interp(marks, distances, y)
    ends = list(zip(mark_x, mark_y, strict=True))
    return list(zip(ends[0::2], ends[1::2], strict=False))


def compute_axis_ticks(max_value: float) -> range:
    """Return round tick values from 0 to at least `max_value`, with at most 8 intervals.

    >>> list(compute_axis_ticks(43.5))
    [0, 10, 20, 30, 40, 50]
    """
    upper_limit = max(1, math.ceil(max_value))
    magnitude = 1
    while True:
        for spacing in (magnitude, 2 * magnitude, 5 * magnitude):
            if upper_limit <= 8 * spacing:
                return range(0, upper_limit + spacing, spacing)
        magnitude *= 10


class Chart(NamedTuple):
    y_label: str
    lines: list[Line]  # in data coordinates. The legend lists those that have a tooltip.


def make_curves(points_by_name: Mapping[str, Sequence[Point]]) -> list[Line]:
    """Return a Line for each name, sorted by final value, descending, as a legend should be."""
    names = sorted(points_by_name, key=lambda name: points_by_name[name][-1][1], reverse=True)
    colors = itertools.cycle(CHART_COLORS)
    return [Line(points_by_name[name], next(colors), width=2.5, tooltip=name) for name in names]


def render_charts(charts: Sequence[Chart], x_label: str, chart_height: int = 260) -> str:
    """Plot `charts` one above another, as SVG."""
    shapes: list[Shape] = []
    for index, chart in enumerate(charts):
        shapes += build_chart(chart, top=index * chart_height + 40, height=chart_height - 75)
    image_height = len(charts) * chart_height + 25
    shapes.append(Label((310, image_height - 15), x_label))
    return render_svg(800, image_height, shapes)


def build_chart(chart: Chart, top: int, height: int) -> list[Shape]:
    all_points = np.concatenate([line.points for line in chart.lines])  # [points, 2]
    x_ticks, y_ticks = map(compute_axis_ticks, all_points.max(axis=0))
    left, width = 50, 520  # with `top` and `height`, the plot area in image coordinates

    def scale_point(x: float, y: float) -> Point:
        image_x = left + width * x / x_ticks[-1]
        image_y = top + height * (1 - y / y_ticks[-1])
        return image_x, image_y

    shapes: list[Shape] = [Label((left + width / 2, top - 20), chart.y_label, size=16)]
    for tick in x_ticks:
        x, y = scale_point(tick, 0)
        shapes.append(Label((x, y + 16), str(tick)))
    for tick in y_ticks:
        x, y = scale_point(0, tick)
        shapes.append(Label((x - 24, y), str(tick)))
        grid_line = [(x, y), (x + width, y)]
        shapes.append(Line(grid_line, "#e3e7eb", width=1))
    for line in chart.lines:
        points = [scale_point(x, y) for x, y in line.points]
        points.insert(0, points[0])  # so that a single-point curve is visible, as a dot
        shapes.append(line._replace(points=points))

    named_lines = [line for line in chart.lines if line.tooltip]
    for y, line in zip(range(top, top + height, 22), named_lines, strict=False):  # those that fit
        shapes.append(Label((left + width + 120, y + 4), line.tooltip, line.color))
    return shapes


# A network's SVG file and its panel in a window show the same diagram. Its columns are the layers,
# and every node has its own row.

POSITIVE_COLOR = "#339af0"
NEGATIVE_COLOR = "#ff922b"
NEUTRAL_COLOR = "#e3e8ee"
NODE_WIDTH = 0.55  # the fraction of a column reserved for nodes; connections curve in the remainder
PANEL_WIDTH = 860

type Panel = Callable[[pygame.Surface, Game], pygame.Surface]  # extends an image with a panel


class Connection(NamedTuple):
    src: Any  # a key of `Diagram.layers`
    dst: Any
    weight: float
    enabled: bool = True
    tooltip: str = ""


class Diagram(NamedTuple):
    layers: dict[Any, int]  # node -> column: 0 for the inputs, and the highest for the output
    labels: dict[Any, str]  # node -> text
    connections: list[Connection]

    @property
    def column_count(self) -> int:
        return 1 + max(self.layers.values())


def compute_layout(diagram: Diagram) -> dict[Any, Array]:
    """Return each node's position, with x and y from 0 to 1. No two nodes have the same y."""
    layers = diagram.layers
    output_layer = diagram.column_count - 1
    nodes = sorted(layers, key=lambda node: layers[node])
    inputs = [node for node in nodes if layers[node] == 0]
    hidden = nodes[len(inputs) : -1]

    # Distribute each kind of node over the full height, and then assign rows in that order.
    heights = {}
    for group in (inputs, nodes[-1:], hidden):
        for index, node in enumerate(group):
            heights[node] = (index + 0.5) / len(group)
    top_to_bottom = sorted(heights, key=lambda node: heights[node])
    positions: dict[Any, Array] = {}
    for row, node in enumerate(top_to_bottom):
        x = layers[node] / output_layer
        y = (row + 0.5) / len(top_to_bottom)
        positions[node] = np.array([x, y])
    return positions


def make_connection_line(
    connection: Connection, start: Array, end: Array, column_width: float
) -> Line:
    """The line follows its source's row, and curves only in the margin before its destination's
    column, so it never passes behind a node. `column_width` includes that margin."""
    half_node_width = NODE_WIDTH / 2 * column_width
    curve_start = np.array([end[0] - column_width + half_node_width, start[1]])
    curve_end = np.array([end[0] - half_node_width, end[1]])
    x = np.linspace(0, 1, 17)
    y = x * x * (3 - 2 * x)  # smoothstep: an S-curve with slope 0 at both ends
    curve = curve_start + np.column_stack([x, y]) * (curve_end - curve_start)
    points = np.vstack([start, curve, end])
    color = POSITIVE_COLOR if connection.weight > 0 else NEGATIVE_COLOR
    width = 2 + min(5, math.log1p(abs(connection.weight)))
    return Line(points.tolist(), color, width, connection.tooltip, dashed=not connection.enabled)


def build_diagram_shapes(
    diagram: Diagram, width: int, height: int, font_size: int
) -> dict[Any, Shape]:
    """Return a curve for each connection, and a rounded box and a label for each node. The keys
    ("connection", index) and ("node", node) let the network panel recolor those shapes."""
    origin = np.array([4 * font_size, 2.5 * font_size])
    size = np.array([width - 6.5 * font_size, height - 5 * font_size])
    column_width = size[0] / (diagram.column_count - 1)
    centers = {node: origin + size * position for node, position in compute_layout(diagram).items()}
    shapes: dict[Any, Shape] = {}
    for index, connection in enumerate(diagram.connections):
        start, end = centers[connection.src], centers[connection.dst]
        shapes["connection", index] = make_connection_line(connection, start, end, column_width)
    for node, (x, y) in centers.items():
        text = diagram.labels[node]
        half_length = font_size * len(text) / 4.5
        ends = [(x - half_length, y), (x + half_length, y)]
        shapes["node", node] = Line(ends, NEUTRAL_COLOR, width=1.7 * font_size, tooltip=text)
        shapes["name", node] = Label((x, y), text, size=font_size)
    legend = "blue: positive, orange: negative, thick: large, dashed: disabled"
    shapes["legend"] = Label((width / 2, height - font_size), legend, size=font_size - 2)
    return shapes


def render_diagram_svg(diagram: Diagram) -> str:
    width = max(740, 220 * diagram.column_count)
    height = 74 + 34 * len(diagram.layers)
    shapes = build_diagram_shapes(diagram, width, height, font_size=14)
    return render_svg(width, height, shapes.values())


def tint_shape(shape: Shape, value: float, min_intensity: float = 0) -> Shape:
    """The sign of `value` selects the hue, and its magnitude, up to 1, the intensity."""
    hue = POSITIVE_COLOR if value > 0 else NEGATIVE_COLOR
    intensity = min(1, min_intensity + abs(value))
    return shape._replace(color=pygame.Color(NEUTRAL_COLOR).lerp(hue, intensity))


def make_network_panel(
    diagram: Diagram,
    compute_values: Callable[[Observation], Mapping[Any, float]],
    title: str,
    height: int,
    bird_index: int = 0,
) -> Panel:
    """The panel colors each node by its value for bird `bird_index`, and each enabled connection
    by its weight times its source's value."""
    column_width = PANEL_WIDTH // diagram.column_count
    row_height = height // len(diagram.layers)
    max_font_size = min(column_width // 11, row_height // 2)
    font_size = int(np.clip(max_font_size, 12, 24))
    shapes = build_diagram_shapes(diagram, PANEL_WIDTH, height, font_size)

    def add_panel(scene: pygame.Surface, game: Game) -> pygame.Surface:
        values = compute_values(game.birds[bird_index].observation)
        for node, value in values.items():
            shapes["node", node] = tint_shape(shapes["node", node], value)
        for index, connection in enumerate(diagram.connections):
            if connection.enabled:
                term = connection.weight * values[connection.src]
                key = ("connection", index)
                shapes[key] = tint_shape(shapes[key], term / 4, min_intensity=0.45)
        panel = render_surface(PANEL_WIDTH, height, shapes.values())
        draw_text(panel, title[-50:], 32, get_bird_color(bird_index), topright=(PANEL_WIDTH, 0))
        image = pygame.Surface((scene.get_width() + PANEL_WIDTH, height))
        image.blit(scene, (0, 0))
        image.blit(panel, (scene.get_width(), 0))
        return image

    return add_panel


# ── 11. Windows and GIFs ──────────────────────────────────────────────────────────────────────────

MAX_GIF_SECONDS = 16
GIF_FPS = 15  # approximate
MAX_GIF_BYTES = 4_800_000
WATCH_FRAMES = 1_200  # the limit per generation, as a good policy's episode lasts minutes
WATCH_SPEED = 4  # the initial playback speed, at which those frames take 10 s
WATCH_SEED = 101_674  # an `article` level whose gaps narrow gradually, from 240 to 148 px
NEXT_SPEED = {1: 4, 4: 16, 16: 1}  # frames per displayed image; the space bar cycles through them
# Our letter keys by their position, for keyboard layouts that have no Latin letters.
KEYS_BY_SCANCODE = {
    pygame.KSCAN_P: pygame.K_p,
    pygame.KSCAN_Q: pygame.K_q,
    pygame.KSCAN_R: pygame.K_r,
    pygame.KSCAN_S: pygame.K_s,
}
type Renderer = Callable[[Game], pygame.Surface]


class Scene(NamedTuple):
    game: Game
    render: Renderer


class PolicyController:
    """A controller for the reference engine, which takes the actions of `policy`."""

    def __init__(self, policy: Policy, params: Any) -> None:
        self.policy = policy
        self.params = jax.device_put(params)
        self.course = get_training_course(params, policy)  # the default for `replay`

        def compute_action(params: Any, values: Array) -> Array:
            observations = Observation(*values[:, None])  # a rollout's shape, with one environment
            return compute_logits(policy, params, observations)[0] > 0

        self.compute_action = compile_function(compute_action)

    def __call__(self, observation: Observation) -> bool:
        values = np.array(observation, np.float32)  # passing one array to JAX is faster than seven
        return bool(self.compute_action(self.params, values))

    def __reduce__(self) -> tuple[Any, ...]:  # for a worker process; compiled code cannot be sent
        return PolicyController, (self.policy, self.params)


def autopilot(policy: Policy, params: Any) -> Controller:
    return PolicyController(policy, params)


def make_playback_controller(flaps: Iterable[Any]) -> Controller:
    """Return a controller that ignores its observation and returns the next bool of `flaps`."""
    remaining_flaps = iter(flaps)
    return lambda observation: next(remaining_flaps)


def start_display() -> bool:
    """Return whether a display exists. Without one, SDL opens an invisible, unclosable window."""
    requested_driver = os.getenv("SDL_VIDEODRIVER")
    has_desktop = "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    if sys.platform == "linux" and not has_desktop and not requested_driver:
        return False
    try:
        pygame.display.init()
    except pygame.error:
        return False
    driver = pygame.display.get_driver()
    return driver == requested_driver or driver not in ("offscreen", "dummy")


def compute_window_size(image: pygame.Surface) -> tuple[int, int]:
    """Return the size of `image`, scaled down if it does not fit on the desktop."""
    desktop = pygame.Rect((0, 0), pygame.display.get_desktop_sizes()[0])
    available_area = desktop.scale_by(0.9, 0.8)
    fitted_area = image.get_rect().fit(available_area)
    return min(image.get_size(), fitted_area.size)


def poll_keys() -> list[int]:
    """Return the keys pressed since the last call. A click maps to space, and closing to escape."""
    keys = []
    for event in pygame.event.get():
        if event.type == pygame.KEYDOWN:
            is_ascii = 0 < event.key < 128
            scancode = getattr(event, "scancode", 0)  # an event that a program posts may lack it
            keys.append(event.key if is_ascii else KEYS_BY_SCANCODE.get(scancode, event.key))
        elif event.type == pygame.MOUSEBUTTONDOWN:
            if event.button <= pygame.BUTTON_RIGHT:  # higher button numbers include wheel events
                keys.append(pygame.K_SPACE)
        elif event.type in (pygame.WINDOWCLOSE, pygame.QUIT):
            keys.append(pygame.K_ESCAPE)
    return keys


class Window:
    """Displays images at a fixed frame rate, scaled to fit the screen, and reports key presses.
    A `with` block closes it. One that is not `enabled` is closed from the start."""

    def __init__(self, enabled: bool = True) -> None:
        # Otherwise SDL handles SIGTERM, which then closes the window without ending the process.
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
        self.owns_display = enabled and not pygame.display.get_init()  # the caller may be using it
        self.is_open = enabled and start_display()
        message = "a window requires a display, and none is available; replay with --gif FILE"
        require_condition(self.is_open or not enabled, message)
        self.native_window: pygame.Window | None = None  # created for the first image
        self.image: pygame.Surface | None = None  # the latest one
        self.clock = pygame.time.Clock()
        self.speed = 1
        self.paused = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close_window()

    def close_window(self) -> None:
        if self.is_open and self.native_window:
            self.native_window.destroy()
        if self.is_open and self.owns_display:
            pygame.display.quit()
        self.is_open = False

    def show_image(self, image: pygame.Surface, fps: int) -> list[int]:
        """Display `image` for 1 / `fps` seconds, and return the keys that were pressed."""
        self.image = image
        if self.native_window is None:
            size = compute_window_size(image)
            self.native_window = pygame.Window("NEATBird", size, resizable=True)
        screen = self.native_window.get_surface()
        screen.fill(DARK_COLOR)
        viewport = image.get_rect().fit(screen.get_rect())
        screen.blit(pygame.transform.smoothscale(image, viewport.size), viewport)
        self.native_window.flip()
        self.clock.tick(fps)
        keys = poll_keys()
        if pygame.K_ESCAPE in keys or pygame.K_q in keys:
            self.close_window()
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

    def show_episode(self, game: Game, max_frames: int, render: Renderer) -> None:
        """Run and display `game`. The keyboard controls only the playback."""
        keys: list[int] = []
        key_help = "P: pause    right: step    S: skip    Esc: close"
        while self.is_open and game.is_running(max_frames) and pygame.K_s not in keys:
            target_frame = game.frame + self.handle_playback_keys(keys)
            game.run_until_frame(min(max_frames, target_frame))
            image = render(game)
            help_text = f"space: speed x{self.speed}    {key_help}"
            draw_text(image, help_text, 26, bottomleft=(0, game.world.height))
            keys = self.show_image(image, game.world.fps)

    def show_generations[T](
        self,
        generations: Iterator[T],
        course: Course,
        policy: Policy,
        make_scene: Callable[["SceneFactory", T], Scene],
    ) -> Iterator[T]:
        """Yield each of `generations`, and then show it if the window is open. A thread trains the
        next one meanwhile, so neither the caller's file writes nor the window delay training."""
        factory = SceneFactory(course, policy)

        def prepare_generation() -> tuple[T | None, Scene | None]:
            generation = next(generations, None)
            if generation and self.is_open:
                return generation, make_scene(factory, generation)
            return generation, None

        self.speed = WATCH_SPEED
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(prepare_generation)
            while True:
                while self.is_open and not pending.done():  # keep responding to the keyboard
                    image = self.image or render_title_image(course.world)
                    self.handle_playback_keys(self.show_image(image, fps=10))
                generation, scene = pending.result()
                if generation is None:
                    return
                pending = pool.submit(prepare_generation)
                yield generation
                if scene:
                    self.show_episode(scene.game, WATCH_FRAMES, scene.render)


def render_title_image(world: World) -> pygame.Surface:
    image = pygame.Surface((world.width + PANEL_WIDTH, world.height))
    image.fill(DARK_COLOR)
    draw_text(image, "Training the first generation...", 48, center=image.get_rect().center)
    return image


class SceneFactory:
    """Makes a run's scenes, each of which shows one population on level WATCH_SEED. JAX computes
    the actions, with one compilation for all scenes, and the reference engine plays them back."""

    def __init__(self, course: Course, policy: Policy) -> None:
        self.course = course

        def compute_flaps(params: Any, levels: Level) -> Array:
            zero_noise = jnp.zeros(levels.max_frames)
            states = reset_envs(levels)
            _, trajectory = collect_trajectory(policy, params, levels, states, zero_noise)
            return trajectory.action[:, 0]  # [frames], for the only environment

        self.compute_population_flaps = compile_function(partial(map_population, compute_flaps))

    def make_scene(
        self, population: Any, group_sizes: dict[str, int], title: str, add_panel: Panel
    ) -> Scene:
        """The birds of `population` have one color per entry of `group_sizes`."""
        color_indices = []  # one per bird
        for color_index, size in enumerate(group_sizes.values()):
            color_indices += [color_index] * size

        def render_frame(game: Game) -> pygame.Surface:
            pairs = zip(game.birds, color_indices, strict=True)
            alive_counts = Counter(index for bird, index in pairs if bird.death_frame is None)
            legend = []
            for color_index, name in enumerate(group_sizes):
                legend.append(f"{name}: {alive_counts[color_index]} of {group_sizes[name]} alive")
            image = render_game(game, legend, color_indices)
            draw_text(image, title, 26, topleft=(0, game.world.ground))
            return add_panel(image, game)

        levels = make_levels(self.course, [WATCH_SEED], WATCH_FRAMES)
        all_flaps = np.asarray(self.compute_population_flaps(population, levels))  # [birds, frames]
        controllers = [make_playback_controller(flaps) for flaps in all_flaps]
        return Scene(Game(self.course, WATCH_SEED, controllers), render_frame)


def copy_game_state(game: Game) -> Game:
    """Return a snapshot of `game` for rendering, which later steps do not modify."""
    snapshot = copy(game)
    snapshot.birds = [copy(bird) for bird in game.birds]
    snapshot.pipes = [copy(pipe) for pipe in game.pipes]
    return snapshot


def encode_gif(snapshots: list[Game], render: Renderer, stride: int) -> bytes:
    from PIL import Image

    images = []
    for snapshot in snapshots:
        surface = render(snapshot)
        image = Image.frombytes("RGB", surface.get_size(), pygame.image.tobytes(surface, "RGB"))
        images.append(image.reduce(2))  # to half size

    # All images share one palette, so that colors do not flicker and only differences are stored.
    sample_stride = 1 + len(images) // 8
    sample = np.vstack([np.asarray(image) for image in images[::sample_stride]])
    palette = Image.fromarray(sample).quantize(255, Image.Quantize.FASTOCTREE)
    images = [image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images]

    # GIF delays are integer centiseconds. Rounding the timestamps, not the delays, prevents drift.
    centiseconds = np.arange(len(images)) * 100 * stride / snapshots[0].world.fps
    milliseconds = 10 * np.round(centiseconds)
    delays = [*np.diff(milliseconds), 1500]  # the last image is shown for 1.5 s
    gif = io.BytesIO()
    first_image, *other_images = images
    first_image.save(gif, "GIF", save_all=True, append_images=other_images, duration=delays, loop=0)
    return gif.getvalue()


def check_gif(path: Path) -> None:
    """Check that a GIF can be written to `path`, so that an error precedes the episode."""
    require_condition(path.suffix.lower() == ".gif", f"the GIF path must end in .gif, not {path}")
    message = f"cannot write {path}: directory {path.parent} does not exist"
    require_condition(path.parent.is_dir(), message)
    require_condition(importlib.util.find_spec("PIL"), "GIFs require Pillow: pip install pillow")


def save_gif(game: Game, max_frames: int, render: Renderer, path: Path) -> None:
    """Run `game` to completion, and write its first and last frames to `path`."""
    check_gif(path)
    stride = max(1, round(game.world.fps / GIF_FPS))  # game frames per image
    max_images = MAX_GIF_SECONDS * game.world.fps // stride
    images_per_end = max_images // 2
    snapshots = []
    while game.is_running(max_frames):
        game.run_until_frame(min(max_frames, game.frame + stride))
        snapshots.append(copy_game_state(game))
        del snapshots[images_per_end:-images_per_end]  # an empty slice until the limit is reached
    gif = encode_gif(snapshots, render, stride)
    while len(gif) > MAX_GIF_BYTES:
        images_per_end = len(snapshots) * 3 // 8  # 25% shorter, at the same playback speed
        del snapshots[images_per_end:-images_per_end]
        gif = encode_gif(snapshots, render, stride)
    write_file(path, gif)


def shorten_paths(paths: list[str]) -> list[str]:
    """Return legend labels: `paths` without their common directory, in at most 24 characters."""
    directories = [path.split(os.sep)[:-1] for path in paths]
    common_components = []
    for components in zip(*directories, strict=False):
        if len(set(components)) > 1:
            break
        common_components.append(components[0])
    common_directory = os.sep.join(common_components)
    labels = []
    for path in paths:
        label = path.removeprefix(common_directory + os.sep)
        label = label.removesuffix(".json")
        labels.append(label[-24:])
    return labels


def replay(
    controllers: dict[str, Controller],
    course: Course | str | None = None,
    seed: int = 0,
    frames: int = TEST_FRAMES,
    gif: Path | str | None = None,
    collide: Callable[[World, Bird, Pipe], bool] = has_box_collision,
    add_panel: Panel | None = None,
) -> None:
    """Run the named `controllers` on one level, in a window or to `gif`, and print each result.
    `course` defaults to the one on which the first trained policy was trained."""
    if course is None:
        course = get_training_course(*controllers.values()) or "article"
    game = Game(course, seed, controllers.values(), collide)
    labels = shorten_paths(list(controllers))

    def render_frame(snapshot: Game) -> pygame.Surface:
        pairs = zip(snapshot.birds, labels, strict=True)
        legend = [f"{bird.score}  {label}" for bird, label in pairs]
        image = render_game(snapshot, legend)
        return add_panel(image, snapshot) if add_panel else image

    if gif is not None:
        save_gif(game, frames, render_frame, parse_path(gif, "gif"))
    else:
        with Window() as window:
            window.show_episode(game, frames, render_frame)
            if window.is_open:
                game.run_until_frame(frames)  # finish a skipped episode without rendering
                window.show_image(render_frame(game), fps=1)  # show the last frame for 1 s
    for name, bird in zip(controllers, game.birds, strict=True):
        print(f"{escape_text(name)}: {describe_episode_end(bird, game)}")


# ── 12. Commands and files ────────────────────────────────────────────────────────────────────────
#
# Shared by the three programs: argument parsing, one-line errors, and atomic file writes.

MAX_FRAMES = 1_000_000
MAX_GENERATIONS = 100_000
MAX_SEED = 2**63 - 1
RUNS_DIRECTORY = Path("runs")
type ParsedArguments = argparse.Namespace
type History = Sequence[Mapping[str, Any]]  # the rows of history.csv


class UserError(ValueError, argparse.ArgumentTypeError):
    """An error that the user can correct. Commands print it as one line, without a traceback."""


def require_condition(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def print_warning(message: str) -> None:
    print(f"warning: {escape_text(message)}", file=sys.stderr)


def escape_text(text: object) -> str:
    r"""Escape control characters, which a terminal would execute, and a file name's invalid bytes.

    >>> print(escape_text("a\x1b[2J\udcff"))
    a\x1b[2J\udcff
    """
    unsafe_character = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unsafe_character, lambda match: ascii(match[0]).strip("'"), str(text))


def parse_number(value: Any, kind: type, name: str, low: float = -3e38, high: float = 3e38) -> Any:
    """Convert `value` to `kind`, int or float, from `low` to `high` (default: float32's range)."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = kind(value)
        is_lossless = float(number) == float(value)  # False for int(2.5)
        if low <= number <= high and is_lossless and not isinstance(value, bool):
            return number
    expected = "an integer" if kind is int else "a number"
    raise UserError(f"{name} must be {expected} from {low:,} to {high:,}, not {value!r:.40}")


def require_list(value: Any, name: str) -> list[Any]:
    """Reject other types: a str or a dict is also iterable, and would be misinterpreted."""
    require_condition(isinstance(value, list), f"{name} must be a list, not {value!r:.40}")
    return value


def parse_path(value: Path | str, name: str = "the path") -> Path:
    """Convert text to a Path, and expand a leading ~, which a shell leaves in `--out=~/run`."""
    if isinstance(value, Path):
        return value
    require_condition(value != "", f"{name} is empty; expected a file or directory name")
    return Path(os.path.expanduser(value))


class StoreOnce(argparse.Action):
    """Stores a flag's value. By default, `argparse` would silently keep only the last of two."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        given_flags = vars(namespace).setdefault("given_flags", set())
        if flag in given_flags:
            previous = getattr(namespace, self.dest)
            parser.error(f"{flag} is given twice, as {previous} and {values}; expected it once")
        given_flags.add(flag)
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=formatter, allow_abbrev=False, **options)  # rejects --gen
        self.register("action", None, StoreOnce)  # the default action

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def add_integer_argument(
        self, flag: str, default: int | None, low: int, high: int, help_text: str
    ) -> None:
        """Add a `flag` that takes an integer from `low` to `high`, inclusive."""
        parse_integer = partial(parse_number, kind=int, name="the value", low=low, high=high)
        if default is not None:
            help_text += f" (default: {default})"
        self.add_argument(flag, type=parse_integer, default=default, metavar="N", help=help_text)

    def add_path_argument(self, flag: str, metavar: str, help_text: str, **options: Any) -> None:
        self.add_argument(flag, type=parse_path, metavar=metavar, help=help_text, **options)

    def parse_with_course(self) -> tuple[ParsedArguments, Course]:
        """Add --world and --course. Return the arguments and the first course that matches both."""
        self.add_argument("--world", help="the physics: neatbird (default) or gravity")
        course_help = "the level generator (default: the world's first course)"
        self.add_argument("--course", choices=COURSES, help=course_help)
        arguments = self.parse_args()
        for course in COURSES.values():
            world_matches = arguments.world is None or arguments.world == course.world.name
            name_matches = arguments.course is None or arguments.course == course.name
            if world_matches and name_matches:
                return arguments, find_course(course)
        courses = [course for course in COURSES.values() if arguments.course in (None, course.name)]
        expected = " or ".join(dict.fromkeys(course.world.name for course in courses))
        context = f" for --course {arguments.course}" if arguments.course else ""
        self.error(f"--world must be {expected}{context}, not {arguments.world!r:.40}")


@contextlib.contextmanager
def wrap_command() -> Iterator[None]:
    """Decorate a `main`, so that it prints a UserError as one line."""
    with contextlib.ExitStack() as cleanup:
        is_interactive = hasattr(sys, "ps1")  # a notebook or a prompt, which owns the process
        if not is_interactive and threading.current_thread() is threading.main_thread():
            configure_process(cleanup)
        try:
            yield
        except (UserError, OSError) as error:
            sys.exit(f"error: {escape_text(error)}")


def configure_process(cleanup: contextlib.ExitStack) -> None:
    """Change process-wide settings for a command. `cleanup` restores each of them."""
    # File writes are atomic, so Ctrl-C or a closed pipe can end the process immediately.
    signals = [] if sys.platform == "win32" else [signal.SIGPIPE]
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # ignored in a script's background job
        signals.append(signal.SIGINT)
    for number in signals:
        previous_handler = signal.signal(number, signal.SIG_DFL)
        cleanup.callback(signal.signal, number, previous_handler)

    if isinstance(sys.stdout, io.TextIOWrapper):
        cleanup.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)  # this also flushes
        sys.stdout.reconfigure(errors="backslashreplace")  # for paths that stdout cannot encode

    platform = os.getenv("JAX_PLATFORMS", "cpu")
    cleanup.callback(jax.config.update, "jax_platforms", jax.config.jax_platforms)
    jax.config.update("jax_platforms", platform)
    try:
        jax.devices()
    except (RuntimeError, AssertionError):
        message = f"JAX cannot start with JAX_PLATFORMS={escape_text(platform)}"
        sys.exit(f"error: {message}; expected an available platform, such as cpu")

    gc.freeze()  # otherwise the garbage collector repeatedly scans all of JAX's objects
    cleanup.callback(gc.unfreeze)


def format_command_line(*arguments: object) -> str:
    """Return a shell command that runs this program, as the user invoked it, with `arguments`."""
    program = sys.argv[0]
    if program.endswith(".py"):
        tokens = ["python", program]
    else:
        tokens = [Path(program).stem]  # an entry point installed by pip
    for argument in arguments:
        token = str(argument)
        if isinstance(argument, Path) and token.startswith(("-", "~")):
            token = os.path.join(os.curdir, token)  # or it would be a flag, or the home directory
        tokens.append(token)
    join_tokens = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return escape_text(join_tokens(tokens))


def read_json[T](path: Path, parse: Callable[[Any], T], megabytes: int = 100) -> T:
    """Apply `parse` to the JSON in `path`. Invalid content raises a UserError that names `path`."""
    try:
        size = path.stat().st_size
        message = f"file size is {size:,} bytes, above the limit of {megabytes:,} MB"
        require_condition(size <= megabytes * 10**6, message)
        return parse(json.loads(path.read_bytes()))  # given bytes, json handles BOMs and UTF-16
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except KeyError as error:
        raise UserError(f"{path}: required key {error!s:.40} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        message = "empty, truncated or not in the expected JSON format"
        raise UserError(f"{path}: {message} ({error})") from None


def write_file(path: Path, content: str | bytes, required: bool = True) -> None:
    """Write a temporary file and rename it to `path`. This is *atomic*: a killed process leaves
    either the old content or the new. A failure raises if `required`, and otherwise warns."""
    if isinstance(content, str):
        content = content.encode()
    target = Path(os.path.realpath(path))  # a rename would replace a symbolic link itself
    temporary_path = target.parent / f".{target.name}.tmp"
    try:
        if os.path.lexists(target) and not target.is_file():
            raise OSError(0, "it is not a regular file")
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:  # a full disk, or on Windows a CSV file that is open in a spreadsheet
        temporary_path.unlink(missing_ok=True)
        message = f"cannot write {path} ({error.strerror})"
        if required:
            raise UserError(message) from error
        print_warning(f"{message}. The run continues.")


def create_run_directory(trainer: str) -> Path:
    """Create runs/`trainer`-N, for the smallest N from 1 that is unused."""
    run_number = 1
    while True:
        directory = RUNS_DIRECTORY / f"{trainer}-{run_number}"
        try:
            directory.mkdir()
            return directory
        except FileExistsError:  # possibly created by a concurrent run
            run_number += 1


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The OS releases it on any exit of the process."""
    with (directory / ".lock").open("ab") as file:
        try:
            if sys.platform == "win32":
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"another process is training in {directory}: stop it first") from None
        except OSError as error:  # some cluster file systems do not support locks
            print_warning(f"{directory} cannot be locked ({error.strerror})")
        yield


@contextlib.contextmanager
def open_run_directory(
    output_directory: Path | None,
    trainer: str,
    run_files: Iterable[str],
    advice: str = "choose another --out",
) -> Iterator[Path]:
    """Lock and yield `output_directory` or a new directory. Reject one with any of `run_files`."""
    (output_directory or RUNS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    directory = output_directory or create_run_directory(trainer)
    with lock_directory(directory):
        for name in run_files:
            file_exists = (directory / name).exists()
            require_condition(not file_exists, f"{directory} already contains a run: {advice}")
        device = jax.devices()[0].device_kind
        print(f"Training on {device}, saving to {escape_text(directory)}", flush=True)
        yield directory


def format_log_line(row: Mapping[str, Any]) -> str:
    """Format one generation's history `row`. Scores are mean pipes per level.

    >>> format_log_line({"generation": 7, "best_score": 31.27, "champion_genes": 12})
    'gen   7  best 31.3  genes 12'
    """
    cells = []
    for name, value in row.items():
        if name == "generation":
            cells.append(f"gen {value:3}")
        elif name.endswith("_score"):
            cells.append(f"{name.removesuffix('_score')} {value:4.1f}")
        else:
            last_word = name.split("_")[-1]
            cells.append(f"{last_word} {value}")
    return "  ".join(cells)


def make_history_chart(history: History, y_label: str, *columns: str) -> Chart:
    points_by_name = {}
    for column in columns:
        points_by_name[column] = [(row["generation"], row[column]) for row in history]
    return Chart(y_label, make_curves(points_by_name))


def save_history(directory: Path, history: History, *other_charts: Chart) -> None:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, fieldnames=list(history[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    write_file(directory / "history.csv", buffer.getvalue(), required=False)
    score_chart = make_history_chart(history, "pipes", "champion_score", "mean_score")
    svg = render_charts([score_chart, *other_charts], "generation")
    write_file(directory / "curve.svg", svg, required=False)


def evaluate_on_test_set(policy: Policy, params: Any, course: Course, directory: Path) -> None:
    seeds = [*TEST_SEEDS, *EXTENDED_TEST_SEEDS]  # one call for both sets, so one compilation
    results = evaluate(policy, params, course, seeds)
    test_results = [result for result in results if result.seed in TEST_SEEDS]
    report = build_report(test_results, course, TEST_FRAMES)
    write_file(directory / "exam.json", json.dumps(report.data, indent=1))
    print(f"\n{report.table}")

    scores = [result.pipes_cleared for result in results if result.seed in EXTENDED_TEST_SEEDS]
    standard_error = np.std(scores, ddof=1) / math.sqrt(len(scores))
    estimate = f"{fmean(scores):.1f} +- {standard_error:.1f} (standard error)"
    print(f"On {len(scores):,} more levels, from {EXTENDED_TEST_SEEDS.start:,}: {estimate}")


# ── 13. Interactive play ──────────────────────────────────────────────────────────────────────────


def play_episode(window: Window, course: Course, seed: int, scores: list[int]) -> int:
    keys: list[int] = []

    def is_flap_pressed(observation: Observation) -> bool:
        return pygame.K_SPACE in keys

    game = Game(course, seed, [is_flap_pressed])
    legend = [f"last: {scores[-1]}    best: {max(scores)}"]
    help_text = "space or click: flap    R: restart    Esc: quit"
    while window.is_open and game.get_alive_birds() and pygame.K_r not in keys:
        if game.frame > 0 or pygame.K_SPACE in keys:  # the episode starts at the first flap
            game.step()
        image = render_game(game, legend)
        draw_text(image, help_text, 26, bottomleft=(0, course.world.height))
        fps = course.world.fps if game.get_alive_birds() else 1  # show the death frame for 1 s
        keys = window.show_image(image, fps)
    return game.birds[0].score


@wrap_command()
def main() -> None:
    parser = Parser(description="Play Flappy Bird: space or a click flaps, R restarts, Esc quits.")
    seed_help = "the level seed (default: random for each episode)"
    parser.add_integer_argument("--seed", None, 0, MAX_SEED, seed_help)
    arguments, course = parser.parse_with_course()
    scores = [0]
    with Window() as window:
        while window.is_open:
            seed = arguments.seed
            if seed is None:
                seed = random.randrange(TEST_SEEDS.start)
            scores.append(play_episode(window, course, seed, scores))
    print(f"Best score: {max(scores)}")


if __name__ == "__main__":
    main()
