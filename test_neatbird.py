"""Tests of game.py, ga_baseline.py and neatbird.py, in that order."""

import copy
import csv
import errno
import gc
import itertools
import json
import math
import os
import pickle
import random
import re
import runpy
import shlex
import signal
import subprocess
import sys
import threading
import time
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pygame
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

import ga_baseline as ga
import game
import neatbird as nb
from game import COURSES, GA_WORLD, NEATBIRD, Game
from neatbird import BIAS, OUTPUT, Config, Gene, Genome

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent
README = (ROOT / "README.md").read_text("utf-8")
ARTICLE = COURSES["article"]
ARTICLE_FILE = ROOT / "assets" / "article_champion.json"
seeds = st.integers(0, 999_999)
peer = runpy.run_path(str(ROOT / ".ci" / "peer.py"))

# One pipes_cleared:death_frame entry per test level. An empty death_frame means survival.
ARTICLE_CHAMPION_TEST_RESULTS = """
1:109 30:2285 0:89 2:233 20:1538 3:310 46:3537 10:788 28:2124 40:3038 6:541 40:3039 33:2503 8:688
23:1818 25:1906 27:2063 32:2490 60:4525 8:686 9:710 36:2731 41:3166 32:2494 4:389 8:625 3:260
6:479 64:4884 0:90 23:1747 0:92 10:783 33:2498 28:2185 45:3462 63:4753 22:1686 44:3325 11:918 0:83
16:1233 18:1439 4:383 66: 66: 4:393 4:338 4:381 14:1145 13:1012 13:1004 66: 0:84 20:1539 8:683
0:85 0:87 8:625 0:89 1:97 12:992 7:553 56:4227 18:1371 0:90 34:2574 0:92 19:1448 7:611 0:88
16:1234 1:160 4:324 13:997 66: 4:381 66: 28:2121 66: 2:175 5:470 0:81 0:91 26:2039 6:478 29:2199
16:1284 39:2948 14:1135 14:1083 4:326 1:97 66: 6:540 19:1513 66: 11:917 2:233 18:1443
"""
IMPASSABLE_TEST_LEVELS = {
    1_000_002: (1, 100),
    1_000_040: (1, 100),
    1_000_042: (48, 3627),
    1_000_056: (1, 99),
    1_000_059: (1, 100),
    1_000_065: (1, 100),
    1_000_080: (47, 3552),
    1_000_082: (1, 99),
    1_000_083: (1, 100),
}


@pytest.fixture(autouse=True, scope="session")
def compilation_cache(tmp_path_factory):
    """Compile each program once. JAX keys its disk cache by computation, so it is never stale."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    yield
    pygame.display.quit()


@pytest.fixture
def run_main(monkeypatch, capsys):
    """Return a function that runs `module.main()` in this process and returns its stdout."""

    def run_main(module, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [f"{module.__name__}.py", *map(str, arguments)])
        module.main()
        return capsys.readouterr().out

    return run_main


@pytest.fixture
def get_error_message(run_main):
    """Return a function that runs a failing command and returns its one-line error message."""

    def get_error_message(module, *arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_main(module, *arguments)
        assert exit_info.value.code.startswith("error: ")
        assert "\n" not in exit_info.value.code
        return exit_info.value.code

    return get_error_message


class Call(NamedTuple):
    args: tuple
    result: object


def record_calls(monkeypatch, owner, name):
    """Wrap the function `owner.name`. Return a list to which each call is appended."""
    calls = []
    function = getattr(owner, name)

    def record_call(*args, **kwargs):
        result = function(*args, **kwargs)
        calls.append(Call(args, result))
        return result

    monkeypatch.setattr(owner, name, record_call)
    return calls


def read_json(path):
    return json.loads(Path(path).read_text())


def run_reference_episode(course, seed, controller, max_frames=5000):
    """Return (score, death_frame) of one episode in the reference engine."""
    episode = Game(course, seed, [controller])
    episode.run_until_frame(max_frames)
    (bird,) = episode.birds
    return bird.score, bird.death_frame


def compute_threshold_logit(depth, observation):
    return observation.y - observation.top - depth


def make_threshold_controller(depth):
    return lambda observation: compute_threshold_logit(depth, observation) > 0


def get_pipe_positions(world, frames):
    """Return the current pipe's index, and its left edge after it moves, on each of `frames`."""
    pipe_index, left = np.transpose([game.get_current_pipe(world, frame) for frame in frames])
    return pipe_index, left - game.PIPE_SPEED


def mock_key_presses(monkeypatch, keys_by_frame):
    """Post each key on its frame. Return a list to which each shown image's size is appended."""
    image_sizes = []
    show_image = game.Window.show_image

    def show_and_post_key(window, image, fps):
        image_sizes.append(image.get_size())
        if key := keys_by_frame.get(len(image_sizes)):
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=key, scancode=0))
        return show_image(window, image, fps=1000)

    monkeypatch.setattr(game.Window, "show_image", show_and_post_key)
    return image_sizes


# ── game.py: courses and engines ──────────────────────────────────────────────────────────────────


@pytest.mark.parametrize(
    ("course", "seed", "start_index", "expected_gaps"),
    [
        ("article", 0, 0, [(157, 228), (311, 237), (113, 260), (468, 207)]),
        ("article", 10, 0, [(124, 138), (397, 260)]),
        ("fair", 0, 0, [(157, 228), (311, 237), (113, 260), (468, 207)]),
        ("fair", 10, 0, [(148, 148), (414, 182)]),
        ("raw", 0, 16, [(59, 196), (389, 133), (149, 232)]),
        ("classic", 0, 0, [(247, 200), (438, 200), (265, 200), (70, 200)]),
        ("gravity", 0, 0, [(266, 160), (148, 160), (244, 160), (277, 160)]),
    ],
)
def test_levels_match_published_gaps(course, seed, start_index, expected_gaps):
    gaps = COURSES[course].generate_level(seed)
    stop_index = start_index + len(expected_gaps)
    assert list(itertools.islice(gaps, start_index, stop_index)) == expected_gaps


@given(st.sampled_from(list(COURSES.values())), seeds, st.integers(1, 2000))
def test_short_level_is_prefix_of_long_level(course, seed, frame_count):
    short_levels = game.make_levels(course, [seed], frame_count)
    long_levels = game.make_levels(course, [seed], 3000)
    pipe_count = short_levels.top.shape[1]
    assert np.array_equal(long_levels.top[:, :pipe_count], short_levels.top)
    assert np.array_equal(long_levels.gap[:, :pipe_count], short_levels.gap)


@pytest.mark.parametrize(
    ("course", "depth", "expected"),
    [
        ("article", 9999, (0, 24)),  # never flaps
        ("article", -9999, (0, 38)),  # always flaps
        ("gravity", 9999, (0, 26)),
        ("gravity", -9999, (0, 32)),
        ("gravity", 120, (79, None)),
        ("gravity", 128, (5, 488)),
    ],
)
def test_threshold_policies_have_expected_results_in_both_engines(course, depth, expected):
    assert run_reference_episode(COURSES[course], 0, make_threshold_controller(depth)) == expected
    assert game.evaluate(compute_threshold_logit, depth, COURSES[course], [0])[0][1:] == expected


def test_score_increments_on_expected_frames():
    def evaluate_score(frames):
        (result,) = game.evaluate(compute_threshold_logit, 125, COURSES["classic"], [0], frames)
        return result.pipes_cleared

    assert [evaluate_score(frames) for frames in (94, 95, 169, 170)] == [0, 1, 1, 2]
    frames = np.arange(1, 75_021)
    _, left = get_pipe_positions(NEATBIRD, frames.tolist())
    scoring_frames = frames[NEATBIRD.has_crossed_score_line(left)]
    assert len(scoring_frames) == 1000
    assert scoring_frames[-1] == 75_020
    assert np.sum(scoring_frames <= 5000) == 66


def test_reward_is_tenth_per_frame_five_per_pipe_and_minus_one_per_collision():
    levels = game.make_levels("gravity", [0], 5000)
    run_episodes = partial(game.run_episodes, compute_threshold_logit)
    final_states = game.map_population(run_episodes, np.array([128, 9999]), levels)
    # The second episode ends on the floor, which has no penalty.
    assert final_states.episode_return[:, 0].tolist() == pytest.approx(
        [48.8 + 25 - 1, 2.6], abs=0.01
    )


collect_trajectory = jax.jit(game.collect_trajectory, static_argnums=0)
compiled_step = jax.jit(game.step)


def make_level(course="article", seed=0, max_frames=600):
    return game.make_levels(course, seed, max_frames)


def run_steps(level, controller, frame_count):
    """Return the (observation, state, reward, done) of each of `frame_count` calls to `step`."""
    observation, state = game.reset(level)
    results = []
    for _ in range(frame_count):
        result = compiled_step(level, state, np.bool_(controller(observation)))
        results.append(jax.device_get(result))
        observation, state, _, _ = results[-1]
    return results


def assert_trees_are_close(actual, expected, tolerance=1e-4):
    jax.tree.map(partial(np.testing.assert_allclose, atol=tolerance), actual, expected)


def test_vmapped_reset_and_step_run_a_batch_of_levels():
    levels = game.make_levels("article", range(64), 1000)  # a pytree with a leading axis of levels
    observation, state = jax.vmap(game.reset)(levels)
    action = observation.top + observation.gap / 2 - observation.y < 12
    observation, state, reward, done = jax.vmap(game.step)(levels, state, action)

    assert {array.shape for array in jax.tree.leaves((observation, state, reward, done))} == {(64,)}
    assert reward.tolist() == pytest.approx([0.1] * 64)
    assert not done.any()
    assert observation.y.tolist() == pytest.approx(np.where(action, 340.5, 357.5).tolist())


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_reset_and_step_run_one_level(transform):
    level = make_level()
    observation, state = transform(game.reset)(level)
    assert_trees_are_close(observation, game.Observation(351.5, 1.5, 157, 228, 470, 311, 237))
    assert (state.frame, state.alive, state.done) == (0, True, False)
    observation, state, reward, done = transform(game.step)(level, state, True)
    assert_trees_are_close(observation, game.Observation(340.5, -11, 157, 228, 465, 311, 237))
    assert (state.frame, float(reward), done) == (1, pytest.approx(0.1), False)
    assert {array.shape for array in jax.tree.leaves((observation, state, reward, done))} == {()}


@pytest.mark.parametrize(
    ("depth", "last_frame", "expected_alive", "expected_score"),
    [(9999, 24, False, 0), (125, 600, True, 7)],
    ids=["death", "frame limit"],
)
def test_finished_episode_has_zero_reward_stays_done_and_reports_its_end(
    depth, last_frame, expected_alive, expected_score
):
    results = run_steps(make_level("classic"), make_threshold_controller(depth), 800)
    _, states, rewards, dones = zip(*results, strict=True)
    assert dones == tuple(frame >= last_frame for frame in range(1, 801))
    assert rewards[last_frame - 1] > 0
    assert not any(rewards[last_frame:])
    expected = (last_frame, expected_alive, expected_score, True)
    for state in states[last_frame - 1 :]:
        assert (state.frame, state.alive, state.score, state.done) == expected


def test_rollout_ends_at_frame_limit_of_level():
    levels = game.make_levels("classic", [0], 510)
    states = game.reset_envs(levels)
    noise = np.zeros((5000, 1))
    long_rollout, trajectory = collect_trajectory(
        compute_threshold_logit, 125, levels, states, noise
    )
    assert trajectory.valid.sum() == 510
    for state in (long_rollout, game.run_episodes(compute_threshold_logit, 125, levels)):
        assert (state.frame.item(), state.score.item(), state.alive.item()) == (510, 6, True)


def test_rewards_of_bird_that_never_flaps_sum_to_its_return():
    level = make_level()
    _, states, rewards, _ = zip(*run_steps(level, lambda _: False, 600), strict=True)
    levels = game.make_levels("article", [0], 600)
    _, trajectory = collect_trajectory(
        compute_threshold_logit, 9999, levels, game.reset_envs(levels), np.zeros((600, 1))
    )
    totals = [sum(rewards), states[-1].episode_return, trajectory.reward.sum().item()]
    assert totals == pytest.approx([2.4] * 3, abs=1e-4)


def test_one_environment_can_be_reset_alone():
    levels = game.make_levels("classic", [0, 0], 600)
    step_envs = jax.jit(jax.vmap(game.step))
    controller = make_threshold_controller(125)
    expected = run_steps(game.index_tree(levels, 0), controller, 650)
    initial = jax.vmap(game.reset)(levels)
    observation, state = initial
    for frame in range(650):
        if frame == 200:
            reset_first = partial(jnp.where, np.array([True, False]))
            observation, state = jax.tree.map(reset_first, initial, (observation, state))
        result = jax.device_get(step_envs(levels, state, controller(observation)))
        observation, state, _, done = result
    assert (state.frame.tolist(), done.tolist()) == ([450, 600], [False, True])
    assert_trees_are_close(game.index_tree(result, 0), expected[449], tolerance=1e-3)
    assert_trees_are_close(game.index_tree(result, 1), expected[649], tolerance=1e-3)


@pytest.mark.parametrize(
    ("y", "expected_alive"), [(6919, True), (6920, False), (-500, True), (-501, False)]
)
def test_bird_dies_at_floor_and_above_ceiling_in_both_engines(y, expected_alive):
    previous_y = y - 15  # the displacement on frame 1, in tenths
    episode = Game(ARTICLE, 0, [lambda _: False])
    episode.birds[0].y = previous_y
    episode.step()
    level = make_level()
    state = game.reset(level)[1]._replace(y=np.int32(previous_y))
    _, state, _, _ = compiled_step(level, state, np.False_)
    assert episode.birds[0].y == state.y == y
    assert bool(episode.get_alive_birds()) == state.alive == expected_alive


def test_policy_receives_one_observation_of_scalars():
    shapes = set()

    def policy(weights, observation):
        shapes.update(jnp.shape(value) for value in observation)
        return weights @ jnp.array([observation.y - observation.top, 1])

    weights = np.float32([1, -128])
    assert game.evaluate(policy, weights, "gravity", range(3))[0] == (0, 5, 488)
    controller = game.autopilot(policy, weights)
    assert run_reference_episode(COURSES["gravity"], 0, controller) == (5, 488)
    assert shapes == {()}


@given(seeds, st.integers(100, 200))
def test_benchmark_game_loop_agrees_with_reference_engine(seed, bias):
    def activate_network(inputs):
        return [np.dot([-8, 0.2, -4, 0.1, -0.1], inputs) + bias / 200]

    def select_action(observation):
        return activate_network([spec.measure(observation) for spec in nb.OBSERVATIONS[:5]])[0] > 0

    expected = run_reference_episode(ARTICLE, seed, select_action, 1500)
    assert peer["run_episode"](activate_network, seed, 1500) == expected


def mock_gpu_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def mock_cpu_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")


@pytest.mark.parametrize("mock_backend", [mock_gpu_backend, mock_cpu_backend])
@pytest.mark.parametrize("chunk_size", [1, 3])
def test_population_function_preserves_order_at_any_size(monkeypatch, mock_backend, chunk_size):
    mock_backend(monkeypatch)
    add_to_population = game.compile_for_population(jnp.add, 200, chunk_size)
    for size in (1, 17, 200):
        assert add_to_population(np.arange(size), 5).tolist() == [*range(5, size + 5)]


@pytest.mark.parametrize(
    ("level_seeds", "state_seeds", "action"),
    [
        ([3], [3], False),
        ([3, 4], [3, 4], np.zeros(2, bool)),
        (3, [3, 4], False),
        (3, 3, np.zeros(1, bool)),
    ],
)
def test_step_rejects_batch_and_names_vmap(level_seeds, state_seeds, action):
    def make_level_or_batch(seeds):
        return game.index_tree(game.make_levels("article", range(5), 1000), seeds)

    _, state = game.reset(make_level_or_batch(state_seeds))
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        game.step(make_level_or_batch(level_seeds), state, action)


@pytest.mark.parametrize("seed", [3, np.int64(3), 2**64])
def test_make_levels_returns_one_level_for_integer_seed(seed):
    expected = game.index_tree(game.make_levels("article", [seed], 1000), 0)
    level = game.make_levels("article", seed, 1000)
    assert (level.top.tolist(), level.gap.tolist()) == (
        expected.top.tolist(),
        expected.gap.tolist(),
    )


@pytest.mark.parametrize("action", [-3.0, -1, 0, False, 0.5, 1, True])
def test_bird_flaps_only_if_action_is_above_zero_in_both_engines(action):
    level = game.index_tree(game.make_levels("article", [0], 100), 0)
    _, state, _, _ = game.step(level, game.reset(level)[1], action)
    episode = Game(ARTICLE, 0, [lambda _: action])
    episode.step()
    assert state.flapped == episode.birds[0].flapped == (action > 0)


@pytest.mark.parametrize(("course", "max_frames"), [("fair", 115), ("fair", 190), ("gravity", 185)])
def test_last_observation_is_independent_of_frame_limit(course, max_frames):
    def get_observation(frame_limit):
        level = game.index_tree(game.make_levels(course, [0], frame_limit), 0)
        observation, *_ = run_steps(level, lambda _: False, max_frames)[-1]
        return observation

    assert get_observation(max_frames) == get_observation(max_frames + 1)


@pytest.mark.parametrize("copy_tree", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("course", ["article", "gravity"])
def test_copied_level_has_same_pytree_structure(course, copy_tree):
    levels = game.make_levels(course, [0], 100)
    assert jax.tree.all(jax.tree.map(np.array_equal, levels, copy_tree(levels)))


def test_endless_game_keeps_at_most_four_pipes():
    episode = Game(ARTICLE, 0, [])
    for _ in range(20_000):
        episode.step()
    assert 2 <= len(episode.pipes) <= 4


# ── game.py: the rules ────────────────────────────────────────────────────────────────────────────
#
# `python -m pytest -k rules` runs these. They pass after any edit of the game that is consistent.

for_each_course = pytest.mark.parametrize("course", COURSES.values(), ids=COURSES)


@for_each_course
def test_rules_of_world_are_consistent(course):
    world = course.world
    assert isinstance(game.PIPE_SPEED, int)
    assert world.compute_displacements(flapped=True).dtype.kind == "i", "expected integer tenths"
    assert world.ceiling <= world.start_y < world.floor
    assert world.first_pipe >= world.bird_x + world.bird_width
    assert world.ground <= world.height
    assert world.ground - 2 * world.bird_height <= world.floor < world.ground

    pipe_index, left = get_pipe_positions(world, range(1, world.count_frames_to_pass(3) + 1))
    assert pipe_index[world.has_crossed_score_line(left)].tolist()[:3] == [0, 1, 2]
    is_beside_next_pipe = world.is_beside_pipe(left + world.pipe_spacing)
    assert not is_beside_next_pipe.any(), "pipe_spacing is too small"


@for_each_course
def test_rules_generate_same_level_from_same_seed(course):
    levels = game.make_levels(course, [0, 0], game.TEST_FRAMES)
    assert np.array_equal(*levels.top), "expected the generator to use only `rng`"
    assert np.array_equal(*levels.gap), "expected the generator to use only `rng`"


def assert_engines_agree(course, seed, select_action):
    episode = Game(course, seed, [lambda _: flap])
    (bird,) = episode.birds
    level = make_level(course, seed)
    observation, state = jax.device_get(game.reset(level))
    while episode.is_running(level.max_frames):
        flap = bool(select_action(observation))
        episode.step()
        message = f"`Game.step` and `step` disagree on frame {episode.frame} of level {seed}"
        assert np.allclose(observation, bird.observation, atol=1e-4), message
        observation, state, _, done = jax.device_get(compiled_step(level, state, np.bool_(flap)))
        assert (state.y, state.t, state.flapped) == (bird.y, bird.t, bird.flapped), message
        assert (state.frame, state.score) == (episode.frame, bird.score), message
        assert state.alive == (bird.death_frame is None), message
        assert done != episode.is_running(level.max_frames), message


@for_each_course
@pytest.mark.parametrize("clearance", [-10_000, -22, 18, 118, 10_000])
@settings(max_examples=6)
@given(seeds, st.sampled_from([0, 0.02, 0.2]))
def test_rules_are_same_in_both_engines(course, clearance, seed, epsilon):
    """The clearances end an episode at the floor, in a lower pipe, at a narrow gap or the frame
    limit, in an upper pipe, and at the ceiling."""
    rng = random.Random(seed)

    def select_action(observation):  # epsilon-greedy: random actions alone reach no pipe
        if rng.random() < epsilon:
            return rng.random() < 0.1
        max_y = observation.top + observation.gap - course.world.bird_height
        return observation.y > max_y - clearance

    assert_engines_agree(course, seed, select_action)


def search_with_step(level):
    """Return the latest possible death frame, by applying both actions to every reachable state.
    This knows no rule, and so it follows any edit of `step`."""
    batch_size = 8192  # one array shape, so one compilation
    step_batch = jax.jit(jax.vmap(game.step, in_axes=(None, 0, 0)))
    actions = np.arange(batch_size) % 2 == 1
    states = jax.tree.map(np.atleast_1d, game.reset(level)[1])
    for frame in range(1, level.max_frames + 1):
        state_count = len(states.y)
        successors = []
        for start in range(0, 2 * state_count, batch_size):
            indices = np.arange(start, start + batch_size) // 2 % state_count
            successors.append(step_batch(level, game.index_tree(states, indices), actions)[1])
        states = jax.tree.map(lambda *arrays: np.concatenate(arrays), *successors)
        states = game.index_tree(states, states.alive)
        if not states.alive.any():
            return frame
        fields = np.column_stack(jax.tree.leaves(states._replace(episode_return=None)))
        hashes = np.int64(fields) @ np.random.default_rng(0).integers(2**40, size=fields.shape[1])
        states = game.index_tree(states, np.unique(hashes, return_index=True)[1])
    return level.max_frames + 1


def assert_perfect_play_follows_step(world):
    """Rules matter most in the narrowest gaps, so compare on those around the passable limit."""
    world = replace(world, first_pipe=world.bird_x + world.bird_width + 20 * game.PIPE_SPEED)
    gaps = np.arange(world.bird_height, world.floor - 200, dtype=np.int32)
    gap = np.tile(gaps, (3, 1)).T  # [levels, pipes]
    levels = game.Level(np.full_like(gap, 200), gap, world, world.count_frames_to_pass())
    death_frames = game.search_perfect_play(levels)
    narrowest = np.argmax(death_frames > levels.max_frames)
    for index in np.clip(narrowest + np.array([-20, -1, 0]), 0, None):
        message = f"`search_perfect_play` and `step` disagree on a gap of {gaps[index]} px"
        assert death_frames[index] == search_with_step(game.index_tree(levels, index)), message


@pytest.mark.parametrize("name", sorted({course.world.name for course in COURSES.values()}))
def test_rules_are_same_in_perfect_play(name):
    worlds = {course.world.name: course.world for course in COURSES.values()}
    assert_perfect_play_follows_step(worlds[name])


def test_flap_cooldown_that_perfect_play_lacks_is_detected(monkeypatch):
    step = game.step

    def step_with_cooldown(level, state, action):
        return step(level, state, action & (state.t >= 2))

    monkeypatch.setattr(game, "step", step_with_cooldown)
    with pytest.raises(AssertionError, match="`search_perfect_play` and `step` disagree"):
        assert_perfect_play_follows_step(NEATBIRD)


def test_edit_of_one_engine_is_detected(monkeypatch):
    monkeypatch.setattr(Game.__init__, "__defaults__", (lambda *_: False,))  # nothing collides
    with pytest.raises(AssertionError, match="`Game.step` and `step` disagree"):
        assert_engines_agree(ARTICLE, 0, make_threshold_controller(0))


# ── game.py: perfect play and the test set ────────────────────────────────────────────────────────


def get_perfect_results(course, seeds, max_frames=5000):
    early_deaths = [game.EpisodeResult(seed, 0, 1) for seed in seeds]
    analyses = game.analyze_deaths(early_deaths, COURSES[course], max_frames)
    return [analysis.perfect for analysis in analyses]


def test_perfect_play_survives_all_but_nine_test_levels():
    results = get_perfect_results("article", game.TEST_SEEDS)
    assert {r.seed: r[1:] for r in results if r[1:] != (66, None)} == IMPASSABLE_TEST_LEVELS
    assert game.summarise(results)["mean"] == 61.08


def test_perfect_play_dies_on_frame_1374_of_raw_level_0():
    assert get_perfect_results("raw", [0]) == [(0, 18, 1374)]


def are_gaps_passable(*gaps):
    """Return, for each size in `gaps`, whether perfect play passes a first pipe with that gap."""
    gap = np.tile(gaps, (3, 1)).T  # [levels, pipes]
    last_frames = game.search_perfect_play(game.Level(np.full_like(gap, 150), gap, NEATBIRD, 120))
    return [frame > 120 for frame in last_frames.tolist()]


def test_minimum_passable_gap_is_144_pixels():
    assert are_gaps_passable(143, 144) == [False, True]


@pytest.mark.parametrize(
    ("course", "max_frames", "expected_score"), [("fair", 5000, 66), ("gravity", 600, 7)]
)
def test_every_fair_and_gravity_level_is_passable(course, max_frames, expected_score):
    results = get_perfect_results(course, range(200), max_frames)
    assert {result[1:] for result in results} == {(expected_score, None)}


@given(st.sampled_from(["classic", "gravity"]), st.integers(1, 700))
def test_perfect_play_score_equals_survivor_score(course, max_frames):
    controller = make_threshold_controller(120)
    score, death_frame = run_reference_episode(COURSES[course], 0, controller, max_frames)
    assert death_frame is None
    assert get_perfect_results(course, [0], max_frames) == [(0, score, None)]


def test_perfect_play_uses_modified_gravity(monkeypatch):
    assert are_gaps_passable(144, 159, 160) == [True, True, True]
    monkeypatch.setattr(game, "GRAVITY", 14)
    assert NEATBIRD.compute_displacements(True)[:7].sum() == -1120  # minimum gap: 48 + 112 px
    assert are_gaps_passable(144, 159, 160) == [False, False, True]


@pytest.mark.parametrize("bird_x", [100, 340])
def test_world_rejects_score_line_that_is_not_beside_bird(bird_x):
    with pytest.raises(ValueError, match="score_line is 230"):
        replace(NEATBIRD, bird_x=bird_x)


@pytest.mark.parametrize("trainer", ["segments", "article", "GA"])
def test_trainer_generates_no_level_from_test_set(monkeypatch, trainer):
    # With the test set this close to 0, any sample from too wide a range includes a test seed.
    monkeypatch.setattr(game, "TEST_SEEDS", range(20, 120))
    monkeypatch.setattr(game, "LAST_TRAINING_SEED", 19)
    calls = record_calls(monkeypatch, game.Course, "generate_level")
    if trainer == "GA":
        generations = ga.evolve_population(ARTICLE, 0)
    else:
        generations = nb.evolve(ARTICLE_CONFIG if trainer == "article" else FAST_CONFIG)
    list(itertools.islice(generations, 2))
    assert max(call.args[1] for call in calls) < 20


def test_training_seeds_cover_range_below_test_set():
    training_seeds = nb.Task(Config(level_count=8192)).sample_level_seeds()
    assert len(set(training_seeds)) > 8000
    assert 990_000 < max(training_seeds) < 1_000_000


def test_article_champion_reproduces_published_test_results():
    network = nb.load_genome(ARTICLE_FILE).network
    results = game.evaluate(nb.policy, network)
    formatted_results = [f"{result.pipes_cleared}:{result.death_frame or ''}" for result in results]
    assert formatted_results == ARTICLE_CHAMPION_TEST_RESULTS.split()
    expected = {"mean": 20.1, "median": 13, "p10": 0, "p90": 60.3, "minimum": 0, "survival": 0.08}
    assert game.summarise(results) == pytest.approx(expected, abs=0.05)
    assert game.evaluate(nb.policy, network, seeds=[0]) == [(0, 54, 4085)]


def test_policy_is_recompiled_after_closure_variable_changes():
    def policy(_, observation):
        return compute_threshold_logit(depth, observation)

    def get_death_frames():
        reference_result = run_reference_episode(ARTICLE, 0, game.autopilot(policy, None))
        return {game.evaluate(policy, seeds=[0])[0].death_frame, reference_result[1]}

    depth = 9999
    assert get_death_frames() == {24}
    depth = -9999
    assert get_death_frames() == {38}


def test_compiled_policy_is_garbage_collected():
    def policy(_, observation):
        return observation.y

    policy_reference = weakref.ref(policy)
    game.evaluate(policy, seeds=[0], frames=1)
    del policy
    gc.collect()
    assert policy_reference() is None


def test_evaluate_accepts_numpy_seeds_and_course_name():
    results = game.evaluate(compute_threshold_logit, 128, "gravity", np.arange(1))
    assert json.dumps(results) == "[[0, 5, 488]]"


def make_gravity_genome():
    """Return a threshold policy that clears every `gravity` pipe, and few `article` pipes."""
    genes = ("height", OUTPUT, -800.0), (BIAS, OUTPUT, -35.0)
    return make_genome({}, *genes, inputs=IDENTITY_RESCALING, course="gravity")


def save_ga_champion(path, course):
    """Save a GA champion that flaps when the bird is more than 115 px below the gap's top."""
    weights = np.zeros(ga.WEIGHT_COUNT)
    weights[[0, 16, 40, 48]] = 1, -1, -115.25 / COURSES[course].world.height, 1
    data = {"version": 1, "trainer": "ga", "course": course, "weights": weights.tolist()}
    Path(path).write_text(json.dumps(data))


@pytest.mark.parametrize("trainer", ["NEAT", "GA"])
def test_evaluate_and_replay_default_to_training_course(captions, trainer):
    if trainer == "NEAT":
        nb.save_genome(make_gravity_genome(), "x.json")
        policy, params = nb.policy, nb.load_genome("x.json").network
    else:
        save_ga_champion("x.json", "gravity")
        policy, params, _ = ga.load_champion("x.json")
    results = game.evaluate(policy, params)
    assert results == game.evaluate(policy, params, "gravity")
    assert game.summarise(results)["mean"] > 20
    game.replay({"x": game.autopilot(policy, params)}, frames=1, gif="x.gif")
    assert "gravity level 0, frame 1" in captions


def test_evaluate_defaults_to_article_course_for_hand_written_policy():
    results = game.evaluate(compute_threshold_logit, 130)
    assert results == game.evaluate(compute_threshold_logit, 130, "article")


def test_evaluate_results_are_independent_of_level_batching():
    results = game.evaluate(compute_threshold_logit, 130, seeds=range(2005), frames=300)
    expected = game.evaluate(compute_threshold_logit, 130, seeds=range(1995, 2005), frames=300)
    assert results[1995:] == expected


# ── game.py: images and windows ───────────────────────────────────────────────────────────────────


def test_mask_collision_ignores_corner_overlap_and_detects_frontal_overlap():
    corner_bird = game.Bird(bool, y=1970)
    frontal_bird = game.Bird(bool, y=1000)
    pipe = game.Pipe(left=290, top=200, gap=200)
    assert game.has_box_collision(NEATBIRD, corner_bird, pipe)
    assert not game.has_mask_collision(NEATBIRD, corner_bird, pipe)
    assert game.has_mask_collision(NEATBIRD, frontal_bird, pipe)


def test_interactive_game_handles_start_flap_restart_collision_and_quit(run_main, monkeypatch):
    game_calls = record_calls(monkeypatch, game, "Game")
    mock_key_presses(
        monkeypatch, {2: pygame.K_SPACE, 6: pygame.K_r, 8: pygame.K_SPACE, 60: pygame.K_ESCAPE}
    )
    assert run_main(game, "--seed", 1) == "Best score: 0\n"
    restarted, crashed, unstarted = [call.result for call in game_calls]
    assert restarted.frame == 4
    assert restarted.birds[0].flapped
    assert restarted.get_alive_birds()
    assert crashed.birds[0].death_frame == 36
    assert crashed.birds[0].flapped
    assert unstarted.frame == 0


def test_left_click_flaps_and_mouse_wheel_does_not():
    game.Window((10, 10))
    for button in (pygame.BUTTON_WHEELUP, pygame.BUTTON_LEFT, pygame.BUTTON_WHEELDOWN):
        pygame.event.post(pygame.event.Event(pygame.MOUSEBUTTONDOWN, button=button))
    assert game.poll_keys() == [pygame.K_SPACE]


@pytest.mark.parametrize(
    ("character", "scancode", "expected_key"),
    [
        ("з", pygame.KSCAN_P, pygame.K_p),
        ("ы", pygame.KSCAN_S, pygame.K_s),
        ("к", pygame.KSCAN_R, pygame.K_r),
        ("p", pygame.KSCAN_R, pygame.K_p),  # Dvorak: a Latin letter overrides its key's position
    ],
)
def test_letter_keys_work_on_other_keyboard_layouts(character, scancode, expected_key):
    game.Window((10, 10))
    pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=ord(character), scancode=scancode))
    assert game.poll_keys() == [expected_key]


def test_replay_works_after_pygame_quit(capsys):
    for name in ("before quit", "after quit"):  # different texts, so that each needs a font
        game.replay({name: lambda _: False}, frames=2, gif="x.gif")
        pygame.quit()
        assert capsys.readouterr().out == f"{name}: 0 pipes, alive at frame 2\n"


def test_exception_in_replay_closes_window():
    def raise_on_second_frame(observation):
        if observation.distance < 470:
            raise ZeroDivisionError
        return False

    with pytest.raises(ZeroDivisionError):
        game.replay({"x": raise_on_second_frame})
    assert not pygame.display.get_init()


def test_escape_closes_window_during_training_and_training_continues(monkeypatch):
    close_calls = record_calls(monkeypatch, game.Window, "close")

    def train_generations():
        deadline = time.monotonic() + 60
        while not close_calls:  # the first generation lasts until the window closes
            assert time.monotonic() < deadline
            time.sleep(0.01)
        yield from (1, 2)

    mock_key_presses(monkeypatch, {3: pygame.K_ESCAPE})
    generations = game.watch_generations(train_generations(), ARTICLE, nb.policy, pytest.fail)
    assert list(generations) == [1, 2]
    assert not pygame.display.get_init()


def test_window_pumps_events_after_it_is_destroyed_and_keeps_callers_display(monkeypatch):
    pygame.display.init()
    pump_calls = record_calls(monkeypatch, pygame.event, "pump")
    game.Window((10, 10)).close()
    assert pump_calls
    assert pygame.display.get_init()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
@pytest.mark.parametrize("command", [[game], [nb, "replay"], [nb, "--watch"], [ga, "--watch"]])
def test_missing_display_is_rejected_before_any_output(get_error_message, monkeypatch, command):
    for name in ("SDL_VIDEODRIVER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert "--gif" in get_error_message(*command)
    assert not os.listdir()


@pytest.fixture
def captions(monkeypatch):
    """A mapping from each text passed to `draw_text` to its color."""
    colors_by_text = {}
    draw_text = game.draw_text

    def record_text(canvas, text, size, color="white", *args, **position):
        colors_by_text[text] = color
        draw_text(canvas, text, size, color, *args, **position)

    monkeypatch.setattr(game, "draw_text", record_text)
    return colors_by_text


def make_species(*genomes):
    return [nb.Individual(genome, 0) for genome in genomes]


def make_scene(start_game, run):
    population, groups, title, diagram = nb.make_view(run)
    return game.Scene(start_game(population), groups, title, [diagram])


def test_neat_scene_counts_alive_birds_per_species_and_shows_champion_network(captions):
    weak = make_genome({}, (BIAS, OUTPUT, -1.0))  # dies on frame 24
    strong = nb.load_genome("shipped")
    species = [make_species(strong, weak), make_species(weak, weak, weak)]
    run = nb.Run(Config(), 3, species, hall_of_fame=[nb.Individual(strong, 0, score=52.94)])
    scene = make_scene(game.compile_playback(ARTICLE, nb.policy), run)
    scene.game.run_until_frame(100)
    assert game.render_scene(scene).width == NEATBIRD.width + game.PANEL_WIDTH
    assert {"generation 3     champion's mean: 52.9", "pipes: 1"} <= captions.keys()
    assert captions["champion: score 1"] == game.get_bird_color(0)
    assert captions["species ranked 1: 1 of 2 alive"] == game.get_bird_color(1)
    assert captions["species ranked 2: 0 of 3 alive"] == game.get_bird_color(2)
    assert {f"h{node} {name}" for node, name in strong.hidden.items()} <= captions.keys()

    scene.game.run_until_frame(game.WATCH_FRAMES)
    (result,) = game.evaluate(
        nb.policy, strong.network, seeds=[game.WATCH_SEED], frames=game.WATCH_FRAMES
    )
    assert (scene.game.birds[0].score, scene.game.birds[0].death_frame) == result[1:]


def test_later_scenes_reuse_compiled_policy_and_rendered_text(monkeypatch):
    trace_calls = record_calls(monkeypatch, nb, "policy")
    start_game = game.compile_playback(ARTICLE, nb.policy)
    species = make_species(nb.load_genome("shipped"))
    run = nb.Run(Config(), 1, [species], hall_of_fame=species)
    game.render_scene(make_scene(start_game, run))
    assert trace_calls
    trace_calls.clear()
    font_calls = record_calls(monkeypatch, pygame.font, "Font")
    game.render_scene(make_scene(start_game, run))
    assert not trace_calls
    assert not font_calls


def test_next_generation_trains_while_current_one_is_watched(monkeypatch):
    monkeypatch.setattr(game, "WATCH_FRAMES", 8)
    second_started = threading.Event()
    species = make_species(make_genome({}))

    def train_generations():
        yield nb.Run(Config(), 1, [species], species)
        second_started.set()

    for _ in game.watch_generations(train_generations(), ARTICLE, nb.policy, nb.make_view):
        assert second_started.wait(timeout=60)


def test_ga_watch_shows_every_generation_and_closes_before_final_test(
    run_main, monkeypatch, captions
):
    monkeypatch.setattr(game, "WATCH_FRAMES", 8)
    display_states = []
    monkeypatch.setattr(
        game, "evaluate_on_test_set", lambda *_: display_states.append(pygame.display.get_init())
    )
    run_main(ga, "--generations", 2, "--watch")
    assert re.findall(r"generation (\d) +champion's mean", " ".join(captions)) == ["1", "2"]
    assert {"champion: score 0", "gap top", "h7 tanh", "flap"} <= captions.keys()
    assert display_states == [False]


def sample_path_points(path):
    """Return points along the straight part and the curve of a connection's SVG element."""
    x1, y1, left, middle, _, _, y2, right, _ = map(float, re.findall(r"[-\d.]+", path.get("d")))
    t = np.linspace(0, 1, 60)[:, None]
    control_points = np.array([(left, y1), (middle, y1), (middle, y2), (right, y2)])
    bernstein_weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    return np.linspace((x1, y1), (left, y1), 60), bernstein_weights @ control_points


def find_gene_paths(svg):
    """Return each innovation number's element in `svg`."""
    paths = {}
    for path in ElementTree.fromstring(svg).findall("{*}path"):
        if match := re.match(r"innovation (\d+)", path.findtext("{*}title")):
            paths[int(match[1])] = path
    return paths


def test_every_connection_shows_sign_of_its_weight_where_it_leaves_its_source():
    genome = nb.load_genome("shipped")
    diagram = nb.build_diagram(genome)
    layout = game.compute_layout(diagram, game.PANEL_WIDTH, 744)
    svg = game.format_svg(1, 1, game.generate_connection_paths(diagram, layout))
    for bird_y in (200, 600):  # opposite signs of `height`, which must not affect a connection
        panel = pygame.Surface((game.PANEL_WIDTH, 744))
        game.draw_panel(panel, diagram, game.Observation(bird_y, 5, 300, 200, 50, 300, 200))
        for innovation, path in find_gene_paths(svg).items():
            (x, y), *_ = sample_path_points(path)[0]
            red, _, blue, _ = panel.get_at((int(x + 4 * layout.font_size + 2), int(y)))
            is_positive = genome.genes[innovation].weight > 0
            assert (blue > red) == (path.get("stroke") == game.POSITIVE_COLOR) == is_positive
        color = panel.get_at(np.subtract(layout.centers["height"], (3 * layout.font_size, 0)))
        assert (color.b > color.r) == (bird_y < 400)


@pytest.mark.parametrize(("enabled", "low", "high"), [(True, 0.8, 1), (False, 0.2, 0.75)])
def test_panel_shows_small_weight_and_draws_disabled_connection_dashed(enabled, low, high):
    diagram = nb.build_diagram(make_genome({}, ("height", OUTPUT, 0.01, enabled)))
    image, layout = game.render_connections(diagram, 744)
    svg = game.format_svg(1, 1, game.generate_connection_paths(diagram, layout))
    points = np.vstack(sample_path_points(find_gene_paths(svg)[0])).astype(int).tolist()
    visible_fraction = np.mean([min(image.get_at(point)[:3]) < 190 for point in points])
    assert low <= visible_fraction <= high


def test_replay_assigns_distinct_colors_and_shows_best_genome_in_panel(run_main, captions):
    os.mkdir("a long directory name")
    for index in range(13):
        genome = nb.load_genome("shipped") if index == 4 else make_genome({}, (BIAS, OUTPUT, 1.0))
        nb.save_genome(genome, f"a long directory name/{index:02}.json")
    output = run_main(nb, "replay", "--genome", "*/*.json", "--max-frames", 40, "--gif", "x.gif")
    colors = {color for text, color in captions.items() if text.endswith(": score 0")}
    assert len(colors) == len(output.splitlines()) == 13
    titles = [Path(text).name for text in captions if text.endswith(".json")]
    assert titles == ["12.json", "04.json"]  # the last file, until its bird dies


def test_load_sprite_accepts_palette_png(monkeypatch):
    for path in game.ASSETS.glob("*.png"):
        with Image.open(path) as image:
            image.quantize(method=Image.Quantize.FASTOCTREE).save(path.name)
    monkeypatch.setattr(game, "ASSETS", Path())
    sprite = game.load_sprite.__wrapped__("bird_1", 68, 48)
    assert (sprite.get_at((0, 0)).a, sprite.get_at((34, 24)).a) == (0, pytest.approx(255, abs=3))


def get_gif_seconds(path):
    """Return the GIF's duration, excluding its last frame, which has an extra delay."""
    with Image.open(path) as gif:
        milliseconds = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    return sum(milliseconds[:-1]) / 1000


@pytest.mark.parametrize("fps", [10, 25, 30, 60])
def test_gif_duration_matches_game_duration(fps):
    course = COURSES["classic"]._replace(world=replace(NEATBIRD, fps=fps))
    game.replay({"x": make_threshold_controller(120)}, course, frames=2 * fps, gif="x.gif")
    assert get_gif_seconds("x.gif") == pytest.approx(1.92, rel=0.06)  # a delay is rounded to 10 ms


def test_long_episode_gif_shows_start_and_end(monkeypatch):
    monkeypatch.setattr(game, "GIF_IMAGES_PER_END", 15)
    render_calls = record_calls(monkeypatch, game, "render_game")
    game.replay({"x": make_threshold_controller(120)}, "gravity", frames=3000, gif="x.gif")
    rendered_frames = [call.args[0].frame for call in render_calls]
    assert rendered_frames == [*range(4, 61, 4), *range(2944, 3001, 4)]


def test_gif_without_pillow_reports_install_command(get_error_message, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "pip install pillow" in get_error_message(nb, "replay", "--gif", "x.gif")


def run_python(*arguments, **variables):
    """Run Python with additional environment `variables`. A value of None removes one."""
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    environment = {name: value for name, value in variables.items() if value is not None}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


def test_missing_device_prints_one_line_and_creates_no_directory():
    process = run_python(ROOT / "neatbird.py", "--out", "a", JAX_PLATFORMS="tpu")
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert not os.listdir()


def test_import_prints_nothing_and_preserves_signal_handler_and_platforms():
    print_state = "print(signal.getsignal(2) is print, jax.config.jax_platforms)"
    setup = "import jax, signal; signal.signal(2, print)"
    script = f"{setup}; import neatbird, ga_baseline; {print_state}"
    assert run_python("-c", script, JAX_PLATFORMS="cuda,cpu").stdout == "True cuda,cpu\n"


def get_process_state():
    handlers = [signal.getsignal(number) for number in sorted(signal.valid_signals())]
    return handlers, jax.config.jax_platforms, gc.get_freeze_count()


@pytest.mark.parametrize("module", [game, ga, nb])
def test_main_leaves_process_unchanged(run_main, monkeypatch, module):
    jax.devices()  # selects the backend before JAX_PLATFORMS is removed
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    gc.unfreeze()
    expected = get_process_state()
    for flag in ("--help", "--unknown"):
        with pytest.raises(SystemExit):
            run_main(module, flag)
        assert get_process_state() == expected


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports require Python 3.15")
def test_json_output_is_valid_with_lazy_imports():
    command = [ROOT / "neatbird.py", "evaluate", "--json", "--max-frames", "100"]
    process = run_python("-X", "lazy_imports=all", *command, PYGAME_HIDE_SUPPORT_PROMPT=None)
    assert len(json.loads(process.stdout)["results"]) == 100


def mock_replace_failure(monkeypatch, file_names, error_code, failure_count=math.inf):
    original_replace = os.replace
    attempts = itertools.count()

    def replace_or_fail(temporary_path, path):
        if Path(path).name in file_names and next(attempts) < failure_count:
            raise OSError(error_code, os.strerror(error_code))
        return original_replace(temporary_path, path)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_write_retries_rename_while_another_process_has_file_open(monkeypatch):
    mock_replace_failure(monkeypatch, ["file"], errno.EACCES, failure_count=10)
    game.write_file(Path("file"), "new")
    assert read_directory(".") == {"file": b"new"}


def test_failed_write_keeps_old_file_and_removes_temporary_file(monkeypatch):
    game.write_file(Path("file"), "old")
    mock_replace_failure(monkeypatch, ["file"], errno.ENOSPC)
    with pytest.raises(game.UserError, match="cannot write 'file'"):
        game.write_file(Path("file"), "new")
    assert read_directory(".") == {"file": b"old"}


@pytest.mark.skipif(os.name == "nt", reason="symbolic links require a privilege on Windows")
@pytest.mark.parametrize("pattern", ["*", "**/*.*"], ids=["ln -s", "cp -rs"])
@pytest.mark.usefixtures("shared_tasks")
def test_resuming_linked_copy_of_run_leaves_original_unchanged(run_main, pattern):
    run_main(nb, *FAST_FLAGS, "--generations", 1, "--out", "original")
    Path("original/.history.csv.tmp").write_text("left by a killed process")
    expected = read_directory("original")
    for path in Path("original").glob(pattern):
        link = "branch" / path.relative_to("original")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    with game.lock_run_directory(Path("original"), is_new_run=False):
        run_main(nb, "--resume", "--generations", 3, "--out", "branch")
    assert read_directory("original") == expected
    assert len(load_run("branch").history) == 3


@pytest.mark.parametrize(
    "command",
    [
        [nb, "--genome"],
        [nb, "--out"],
        [nb, "evaluate", "--genome"],
        [nb, "replay", "--gif"],
        [ga, "--out"],
        [ga, "--replay"],
    ],
)
def test_empty_path_is_rejected(get_error_message, command):
    assert "is empty" in get_error_message(*command, "")
    assert not os.listdir()


def test_tilde_in_path_expands_to_home_directory(run_main, monkeypatch, tmp_path, mock_training):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    run_main(nb, "--out=~/run")
    run_main(nb, "draw", "--output=~/x.svg")
    assert os.listdir() == ["home"]
    assert sorted(os.listdir("home")) == ["run", "x.svg"]


def test_legend_renders_file_name_that_is_not_unicode():
    assert (
        game.render_text("\udcff", 20, "white", None).size
        == game.render_text("?", 20, "white", None).size
    )


# ── ga_baseline.py ────────────────────────────────────────────────────────────────────────────────


def test_ga_network_is_5_8_1_on_article_inputs():
    weights = np.random.default_rng(0).normal(size=57)
    inputs = np.array([300 / 600, -4 / 20, 120 / 600, 280 / 600, 450 / 900])
    hidden = np.tanh(inputs @ weights[:40].reshape(5, 8) + weights[40:48])
    expected = hidden @ weights[48:56] + weights[56]
    observation = game.Observation(*np.float32([300, -4, 120, 160, 450, 0, 0]))
    logit = ga.Policy(COURSES["gravity"])(weights, observation)
    assert float(logit) == pytest.approx(expected, abs=1e-5)


def test_ga_fitness_is_tenth_per_frame_plus_ten_per_pipe():
    final_state = game.make_initial_state(game.make_levels(ARTICLE, range(2), 300))
    final_state = final_state._replace(frame=np.array([[100, 300]]), score=np.array([[1, 3]]))
    assert ga.compute_fitness(final_state).tolist() == [40]


def test_ga_mutation_perturbs_15_percent_of_weights_with_sigma_half():
    perturbations = ga.mutate(np.zeros((2000, 57)), np.random.default_rng(0))
    assert (perturbations != 0).mean() == pytest.approx(0.15, abs=0.005)
    assert perturbations[perturbations != 0].std() == pytest.approx(0.5, abs=0.01)


@given(seeds)
def test_ga_keeps_ten_elites_and_selects_parents_from_top_thirty(seed):
    rng = np.random.default_rng(seed)
    fitnesses = rng.permutation(150)
    parents = np.outer(fitnesses, np.ones(57))  # each weight equals its genome's fitness
    population = ga.reproduce(parents, fitnesses, rng)
    assert population.shape == (150, 57)
    assert (np.arange(149, 139, -1) == population[:10].T).all()
    # Most weights are not mutated, so a child's median weight is its parent's fitness.
    assert np.median(population[10:], axis=1).min() >= 120


@pytest.mark.parametrize("population_size", [5, 20])
def test_ga_runs_with_population_smaller_than_parent_count(monkeypatch, population_size):
    monkeypatch.setattr(ga, "POPULATION_SIZE", population_size)
    generations = itertools.islice(ga.evolve_population(ARTICLE, 0), 3)
    assert [len(generation.population) for generation in generations] == [population_size] * 3


def test_ga_replaces_champion_only_with_a_better_genome(monkeypatch):
    save_ga_champion("x.json", "classic")
    strong = ga.load_champion("x.json").weights
    weak = np.zeros(ga.WEIGHT_COUNT)  # never flaps
    genomes = iter([strong, weak])
    monkeypatch.setattr(ga, "POPULATION_SIZE", 5)
    monkeypatch.setattr(ga, "reproduce", lambda *_: np.tile(next(genomes), (5, 1)))
    first, second, third = itertools.islice(ga.evolve_population(COURSES["classic"], 0), 3)
    assert np.array_equal(second.champion, strong)
    assert np.array_equal(third.champion, strong)
    assert first.champion_score < second.champion_score == third.champion_score


def test_ga_champion_can_be_pickled():
    save_ga_champion("x.json", "gravity")
    champion = ga.load_champion("x.json")
    policy, weights, course = pickle.loads(pickle.dumps(champion))
    assert course.name == "gravity"
    assert game.evaluate(policy, weights) == game.evaluate(champion.policy, champion.weights)


def test_ga_gives_equal_generation_with_gpu_and_cpu_settings(monkeypatch):
    monkeypatch.setattr(ga, "POPULATION_SIZE", 5)
    generations = []
    for mock_backend in (mock_cpu_backend, mock_gpu_backend):
        mock_backend(monkeypatch)
        generations.append(next(ga.evolve_population(ARTICLE, 0)))
    assert_trees_are_close(*generations)


def test_ga_trains_saves_and_replays_with_same_test_score(run_main, get_error_message):
    run_main(ga, "--world", "gravity", "--generations", 20, "--out", "ga")
    report = read_json("ga/exam.json")
    assert report["summary"]["survival"] >= 0.95
    assert np.loadtxt("ga/history.csv", delimiter=",", skiprows=1).shape == (20, 4)
    output = run_main(ga, "--replay", "ga/best_genome.json", "--seed", 1_000_000, "--gif", "ga.gif")
    assert f": {report['results'][0]['pipes_cleared']} pipes" in output
    assert "already contains a run" in get_error_message(ga, "--out", "ga")
    assert "GA champion" in get_error_message(nb, "evaluate", "--genome", "ga/best_genome.json")
    assert "GA champion's trainer must be 'ga'" in get_error_message(ga, "--replay", ARTICLE_FILE)


# ── neatbird.py: genomes ──────────────────────────────────────────────────────────────────────────

HIGH_MUTATION_CONFIG = Config(split_chance=0.7, connect_chance=1, perturb_sigma=0.05)
SMALL_CONFIG = Config(population=30, generations=3)
# For tests of anything but the score. They share these array shapes, and so their compilations.
FAST_CONFIG = Config(population=20, generations=2, updates=8, level_count=20)
FAST_FLAGS = ["--population", 20, "--set", "updates=8", "level_count=20"]
INPUT_NAMES = [spec.name for spec in nb.OBSERVATIONS[:5]]
SOURCE_NODES = [*INPUT_NAMES, BIAS]
IDENTITY_RESCALING = dict.fromkeys(INPUT_NAMES, nb.Rescaling(offset=0.0, scale=1.0))


def make_genome(hidden, *genes, **kwargs):
    return Genome(
        hidden, {innovation: Gene(*gene) for innovation, gene in enumerate(genes)}, **kwargs
    )


def apply_operations(seed, operations):
    """Return three genomes after `operations`: (i, None) mutates i, and (i, j) is a crossover.

    As in training, the tracker is rebuilt before a mutant can be mutated again.
    """
    rng = np.random.default_rng(seed)
    tracker = nb.InnovationTracker([])
    population = [nb.make_minimal_genome("article", tracker, rng) for _ in range(3)]
    changed_indices = set()
    for i, j in operations:
        if {i, j} & changed_indices:
            tracker = nb.InnovationTracker(population)
            changed_indices.clear()
        changed_indices.add(i)
        if j is not None:
            population[i] = nb.crossover(population[i], population[j], rng)
        elif len(population[i].hidden) < 12:
            population[i] = nb.mutate(population[i], tracker, HIGH_MUTATION_CONFIG, rng)
    return population


genome_indices = st.integers(0, 2)
operation_lists = st.lists(
    st.tuples(genome_indices, st.none() | genome_indices), min_size=20, max_size=120
)
populations = st.builds(apply_operations, seeds, operation_lists)


REFERENCE_ACTIVATIONS = {
    "add": lambda s: s,
    "sigmoid": lambda s: (1 + math.tanh(s / 2)) / 2,
    "tanh": math.tanh,
    "relu": lambda s: max(s, 0),
    "gaussian": lambda s: math.exp(-s * s),
    "sin": math.sin,
    "abs": abs,
    "square": lambda s: s * s,
}


def compute_expected_logit(genome, inputs):
    """Evaluate `genome` as the file format defines it, in double precision and without JIT."""
    values = dict(zip(genome.inputs, np.float64(inputs), strict=True)) | {BIAS: 1}

    def evaluate_node(node):
        if node not in values:
            genes = [g for g in genome.genes.values() if g.enabled and g.dst == node]
            terms = [g.weight * evaluate_node(g.src) for g in genes]
            name = genome.hidden.get(node, "add")
            if name == "multiply":
                values[node] = math.prod(terms)
            else:  # a user-defined activation has no independent reference
                function = REFERENCE_ACTIVATIONS.get(name, nb.ACTIVATIONS[name])
                values[node] = float(function(sum(terms, 0.0)))
        return values[node]

    return evaluate_node(OUTPUT)


def sample_inputs(env_count):
    """Return rescaled network inputs of shape [inputs, env_count]."""
    shape = (len(nb.OBSERVATIONS), env_count)
    return np.float32(np.random.default_rng(1).uniform(-0.5, 0.5, shape))


@given(populations)
def test_mutation_and_crossover_preserve_valid_dag(population):
    for genome in population:
        edges = {(gene.src, gene.dst) for gene in genome.genes.values() if gene.enabled}
        for src, dst in edges:
            assert src in [*genome.inputs, BIAS, *genome.hidden]
            assert dst in [OUTPUT, *genome.hidden]
        while edges:  # repeatedly removing source nodes empties a DAG
            targets = {dst for _, dst in edges}
            remaining_edges = {(src, dst) for src, dst in edges if src in targets}
            assert remaining_edges != edges
            edges = remaining_edges


@given(populations)
def test_innovation_numbers_map_one_to_one_to_connections(population):
    activations = {}
    connections = {}
    for genome in population:
        for node, activation in genome.hidden.items():
            assert activations.setdefault(node, activation) == activation
        for innovation, gene in genome.genes.items():
            connection = (gene.src, gene.dst)
            assert connections.setdefault(innovation, connection) == connection
    assert len(set(connections.values())) == len(connections)


def make_mutants(parent, child_count, **settings):
    config = Config(**{"perturb_sigma": 0, "split_chance": 0, "connect_chance": 0} | settings)
    tracker = nb.InnovationTracker([parent])
    rng = np.random.default_rng(0)
    return [nb.mutate(parent, tracker, config, rng) for _ in range(child_count)]


def test_mutation_perturbs_every_weight_with_perturb_sigma():
    parent = make_genome({}, ("gap", OUTPUT, 3.0), (BIAS, OUTPUT, -2.0))
    children = make_mutants(parent, 1000, perturb_sigma=0.1)
    for innovation, gene in parent.genes.items():
        weights = [child.genes[innovation].weight for child in children]
        assert np.mean(weights) == pytest.approx(gene.weight, abs=0.02)
        assert np.std(weights) == pytest.approx(0.1, rel=0.1)


def test_mutation_splits_connection_with_configured_probability():
    children = make_mutants(make_genome({}, ("gap", OUTPUT, 3.0)), 1000, split_chance=0.3)
    assert np.mean([len(child.hidden) for child in children]) == pytest.approx(0.3, abs=0.05)


def test_no_connection_is_split_when_max_hidden_is_zero():
    parent = make_genome({}, ("gap", OUTPUT, 3.0))
    (child,) = make_mutants(parent, 1, split_chance=1, max_hidden=0)
    assert child.genes == parent.genes


def test_mutation_can_add_every_new_acyclic_connection():
    parent = make_genome({7: "sin", 8: "sin"}, (7, 8, 1.0), (8, OUTPUT, 1.0))
    added = set()
    for child in make_mutants(parent, 500, connect_chance=1):
        new_genes = [gene for gene in child.genes.values() if gene not in parent.genes.values()]
        assert len(new_genes) <= 1
        added.update((gene.src, gene.dst) for gene in new_genes)
    from_sources = set(itertools.product(nb.get_source_nodes(), [7, 8, OUTPUT]))
    assert added == from_sources | {(7, OUTPUT)}


def test_identical_splits_share_innovation_numbers_and_keep_original_weight():
    parent = make_genome({7: "sin"}, ("gap", OUTPUT, -3.0))
    tracker = nb.InnovationTracker([parent])
    child1, child2 = (
        nb.split_connection(parent, tracker, np.random.default_rng(0)) for _ in range(2)
    )
    expected = make_genome({}, ("gap", OUTPUT, -3, False), ("gap", 8, 1), (8, OUTPUT, -3))
    assert child1.genes == child2.genes == expected.genes
    assert parent.genes[0].enabled


@given(populations, seeds)
def test_crossover_child_has_union_of_parent_genes(population, seed):
    parents = population[:2]
    child = nb.crossover(*parents, np.random.default_rng(seed))
    assert set(child.genes) == set(parents[0].genes) | set(parents[1].genes)
    for innovation, gene in child.genes.items():
        parent_genes = [
            parent.genes[innovation] for parent in parents if innovation in parent.genes
        ]
        assert gene.weight in [parent_gene.weight for parent_gene in parent_genes]


def test_matching_gene_takes_either_weight_and_enabled_flag_of_parent1():
    parent1 = make_genome({}, ("gap", OUTPUT, 1.0, False))
    parent2 = make_genome({}, ("gap", OUTPUT, 2.0, True))
    rng = np.random.default_rng(0)
    genes = [nb.crossover(parent1, parent2, rng).genes[0] for _ in range(1000)]
    assert np.mean([gene.weight for gene in genes]) == pytest.approx(1.5, abs=0.05)
    assert not any(gene.enabled for gene in genes)


@pytest.mark.parametrize(
    ("removed_node", "expected_nodes", "expected_genes"),
    [(7, [8, 9], [2, 3, 4, 5, 6]), (8, [9], [3, 4, 5]), (9, [7, 8], [0, 1, 2, 3])],
)
def test_remove_node_also_removes_exclusively_upstream_nodes(
    removed_node, expected_nodes, expected_genes
):
    edges = [("gap", 7), (7, 8), (8, OUTPUT), (BIAS, OUTPUT), (BIAS, 9), (9, OUTPUT), (9, 8)]
    parent = make_genome(dict.fromkeys([7, 8, 9], "sin"), *((*edge, 1.0) for edge in edges))
    child = nb.remove_node(parent, removed_node)
    assert (list(child.hidden), list(child.genes)) == (expected_nodes, expected_genes)


@given(populations)
def test_compatibility_distance_is_symmetric_with_zero_diagonal(population):
    distances = np.array(
        [[nb.compute_compatibility_distance(a, b) for a in population] for b in population]
    )
    assert distances == pytest.approx(distances.T)
    assert not distances.diagonal().any()


@given(seeds, st.integers(1, 5))
def test_no_single_swap_improves_medoids(seed, medoid_count):
    points = np.random.default_rng(seed).normal(size=12)
    distances = abs(points[:, None] - points)
    medoids = nb.find_medoids(distances, medoid_count)
    for index, other in itertools.product(range(medoid_count), range(12)):
        swapped = [*medoids[:index], other, *medoids[index + 1 :]]
        assert distances[swapped].min(axis=0).sum() >= distances[medoids].min(axis=0).sum() - 1e-8


def test_speciate_finds_clusters_when_medoids_come_from_a_sample():
    genomes = [Genome({}, {i % 5: Gene(INPUT_NAMES[i % 5], OUTPUT, i / 300)}) for i in range(300)]
    population = [nb.Individual(genome, -index) for index, genome in enumerate(genomes)]
    all_species = nb.speciate(population, 5, np.random.default_rng(0))
    indices = [[population.index(member) for member in species] for species in all_species]
    assert sorted(indices) == [list(range(first, 300, 5)) for first in range(5)]


# ── neatbird.py: networks and training ────────────────────────────────────────────────────────────


def test_approximate_sine_matches_numpy():
    for limit, tolerance in [(10, 1e-6), (100, 1e-5)]:
        x = np.linspace(-limit, limit, 5001, dtype=np.float32)
        assert np.asarray(nb.approximate_sine(x)) == pytest.approx(np.sin(x), abs=tolerance)


activate_network = jax.jit(nb.activate_network)
compute_loss_gradient = jax.jit(jax.grad(nb.compute_reinforce_loss), static_argnames="config")


def build_padded_network(genome):
    return nb.build_network(genome, hidden_capacity=30)


@given(populations)
def test_plain_and_matrix_forward_passes_match_genome_definition(population):
    observations = sample_observations(8)
    for genome in population:
        network = build_padded_network(genome)
        inputs = np.asarray(nb.compute_inputs(network, observations))
        expected_logits = [compute_expected_logit(genome, x) for x in inputs.T]
        expected = pytest.approx(expected_logits, rel=1e-3, abs=1e-4)
        assert activate_network(network, inputs).tolist() == expected
        values = [
            nb.compute_node_values(genome, game.index_tree(observations, i)) for i in range(8)
        ]
        assert [node_values[OUTPUT] for node_values in values] == expected


def test_neat_policy_returns_one_logit_for_scalar_observation():
    genome = nb.load_genome("shipped")
    observation = game.Observation(410.0, -11.0, 300.0, 170.0, 60.0, 100.0, 200.0)
    logit = jax.jit(nb.policy)(genome.network, observation)
    assert logit.shape == ()
    expected = nb.compute_node_values(genome, observation)[OUTPUT]
    assert float(logit) == pytest.approx(expected, abs=1e-2)


def test_network_output_is_independent_of_env_count():
    network = nb.load_genome("shipped").network
    inputs = sample_inputs(100)
    unbatched_logits = [activate_network(network, x[:, None]).item() for x in inputs.T]
    tolerance = 1e-3 if game.is_gpu_backend() else 0
    expected = pytest.approx(unbatched_logits, rel=0, abs=tolerance)
    assert activate_network(network, inputs).tolist() == expected


def sample_observations(env_count):
    """Return an Observation of [env_count] arrays, sampled near the center of a gap."""
    center = np.float32([400, 0, 300, 200, 120, 300, 200])[:, None]
    half_range = np.float32([25, 8, 20, 25, 60, 100, 20])[:, None]
    offsets = np.random.default_rng(1).uniform(-1, 1, (7, env_count))
    return game.Observation(*np.float32(center + half_range * offsets))


def assert_gradient_matches_finite_differences(
    genome, step_size, entropy_coefficient=0, **tolerance
):
    rng = np.random.default_rng(0)
    network = build_padded_network(genome)
    batch = nb.Batch(sample_observations(8), rng.random(8) < 0.5, rng.normal(size=8), np.ones(8))
    inputs = np.asarray(nb.compute_inputs(network, batch.observation))

    def compute_loss(innovation, step_size):
        gene = genome.genes[innovation]._replace(weight=genome.genes[innovation].weight + step_size)
        perturbed = replace(genome, genes=genome.genes | {innovation: gene})
        logits = np.array([compute_expected_logit(perturbed, x) for x in inputs.T])
        log_flap = -np.logaddexp(0, -logits)
        log_no_flap = -np.logaddexp(0, logits)
        entropy = -np.exp(log_flap) * log_flap - np.exp(log_no_flap) * log_no_flap
        log_probability = np.where(batch.action, log_flap, log_no_flap)
        return -batch.advantage @ log_probability - entropy_coefficient * entropy.sum()

    config = Config(temperature=1, entropy=entropy_coefficient)
    gradient = np.asarray(compute_loss_gradient(network.weights, network, batch, config))
    assert not gradient[~network.connection_mask].any()
    for innovation, gene in nb.get_active_genes(nb.replace_weights(genome, gradient)).items():
        difference = compute_loss(innovation, step_size) - compute_loss(innovation, -step_size)
        slope = difference / (2 * step_size)
        assert gene.weight == pytest.approx(slope, **tolerance)


@pytest.mark.parametrize("activation", nb.ACTIVATIONS)
@pytest.mark.parametrize("fan_in", [0, 1, 6])
def test_every_activation_has_correct_value_and_gradient_at_any_fan_in(activation, fan_in):
    genes = [(src, 77, 1.3 - 0.4 * i) for i, src in enumerate(SOURCE_NODES[:fan_in])]
    genome = make_genome({77: activation}, *genes, (77, OUTPUT, 2.0))
    inputs = sample_inputs(8)
    logits = np.asarray(activate_network(build_padded_network(genome), inputs))
    assert logits == pytest.approx([compute_expected_logit(genome, x) for x in inputs.T], abs=2e-5)
    assert_gradient_matches_finite_differences(genome, 1e-5, rel=1e-3, abs=1e-3)


@given(populations)
def test_gradients_of_evolved_networks_match_finite_differences(population):
    assert_gradient_matches_finite_differences(population[0], 1e-6, rel=5e-3, abs=1e-3)


@pytest.fixture(scope="module")
def untrained_genome():
    genes = [(src, OUTPUT, w) for src, w in zip(SOURCE_NODES, [-2.0, 2, 0, 0, 0, -1], strict=True)]
    return make_genome({77: "abs"}, *genes, ("height", 77, 1.0))


def test_entropy_gradient_matches_finite_differences(untrained_genome):
    assert_gradient_matches_finite_differences(
        untrained_genome, 1e-5, entropy_coefficient=2, rel=1e-3, abs=1e-3
    )


@pytest.fixture(scope="module")
def task():
    return nb.compile_task(SMALL_CONFIG)


def evolve_with_task(task, *arguments):
    """Run `nb.evolve` with an existing `task`, as tracing a new one takes seconds."""
    runs = nb.evolve(*arguments)
    with mock.patch.object(nb, "compile_task", lambda config: task):
        first_run = next(runs)
    yield first_run
    yield from runs


def make_lazy_task(config):
    """Return a task that compiles only the functions that a test calls."""
    task = nb.TASKS[config.episodes](config)
    task.compiled = nb.CompiledFunctions(task)
    return task


@pytest.fixture(scope="module")
def tasks_by_config(task):
    return {replace(SMALL_CONFIG, generations=1): task}


@pytest.fixture
def shared_tasks(monkeypatch, tasks_by_config):
    """Reuse one task for all runs that differ only in `generations`, as tracing takes seconds.
    A test that patches the algorithm or the game must not use this."""

    def get_task(config):
        key = replace(config, generations=1)
        return tasks_by_config.setdefault(key, make_lazy_task(key))

    monkeypatch.setattr(nb, "compile_task", get_task)


def evaluate_genome(genome, task):
    (elite,) = nb.evaluate_elites([genome], 0, task)
    return elite


def sample_segments_for_elite(task, genome, segment_count):
    """Sample segments with `genome` as the only elite, or with no elite if it is None."""
    species = [[evaluate_genome(genome, task)]] if genome else []
    run = nb.Run(task.config, species=species)
    rng = np.random.default_rng(0)
    return nb.sample_segments(segment_count, task.training_levels, run, task, rng)


def sample_segments_at_death(pipe_index, segment_count):
    """Return the openings and the mid-level segments for one death at `pipe_index` of level 0."""
    task = nb.SegmentTask(Config(eval_seeds=(0,), focus=1))
    death_frame = NEATBIRD.count_frames_to_pass(pipe_index) + 5
    final_states = game.make_initial_state(task.selection_levels)
    final_states = final_states._replace(alive=np.array([False]), frame=np.array([death_frame]))
    elite = nb.Individual(make_genome({}), 0, final_states=final_states)
    run = nb.Run(task.config, species=[[elite]])
    rng = np.random.default_rng(0)
    segments = nb.sample_segments(segment_count, task.selection_levels, run, task, rng)
    is_midlevel = segments.initial_states.flapped
    return game.index_tree(segments, ~is_midlevel), game.index_tree(segments, is_midlevel)


def test_segment_sampling_prioritizes_elite_death_locations(task):
    def measure_narrow_fraction(elite):
        gaps = sample_segments_for_elite(task, elite, 2000).levels.gap[:, 0]
        return np.mean(gaps < 175)

    assert measure_narrow_fraction(nb.load_genome(ARTICLE_FILE)) > 3 * measure_narrow_fraction(None)


def test_fixed_fraction_of_segments_are_openings_for_any_death_locations():
    openings, midlevel = sample_segments_at_death(pipe_index=3, segment_count=8000)
    assert len(openings.levels.top) / 8000 == pytest.approx(nb.OPENING_PROBABILITY, abs=0.02)
    assert set(openings.levels.top[:, 0]) == {157}
    assert set(midlevel.levels.top[:, 0]) == {468}


def test_segment_starts_at_reset_state_or_pixel_aligned_in_previous_gap():
    openings, midlevel = sample_segments_at_death(pipe_index=1, segment_count=200)
    assert np.unique(openings.levels.top, axis=0).tolist() == [[157, 311]]
    assert np.unique(midlevel.levels.top, axis=0).tolist() == [[311, 113]]
    assert_trees_are_close(openings.initial_states, jax.vmap(game.reset)(openings.levels)[1])
    states = midlevel.initial_states
    assert NEATBIRD.is_inside_gap(states.y, 157, 228).all()
    assert not (states.y % 10).any()
    assert set(states.pipes.left) == {500}  # the previous pipe is just behind the bird


def test_advantage_is_return_minus_group_mean():
    returns = np.float32([[8] + [0] * 7, [3] * 8])
    assert nb.compute_advantages(returns.ravel()).tolist() == [7] + [-1] * 7 + [0] * 8


@pytest.fixture(scope="module")
def segment_rollout(untrained_genome, task):
    """The final states and the trajectory of 2,048 groups, at a temperature of 0.5."""
    segments = sample_segments_for_elite(task, untrained_genome, 2048)
    segments = jax.tree.map(lambda x: x.repeat(nb.GROUP_SIZE, axis=0), segments)
    noise = np.random.default_rng(0).logistic(0, 0.5, (task.episode_frames, 2048 * nb.GROUP_SIZE))
    return collect_trajectory(nb.policy, untrained_genome.network, *segments, noise)


@pytest.mark.parametrize(("entropy", "tied_group_count"), [(0, 0), (0.5, 1536), (0.5, 2048)])
def test_sampled_gradient_approximates_full_batch_gradient(
    untrained_genome, segment_rollout, entropy, tied_group_count
):
    final_states, trajectory = segment_rollout
    network = untrained_genome.network
    config = Config(temperature=0.5, entropy=entropy)
    returns = np.array(nb.compute_segment_returns(NEATBIRD, final_states, config))
    returns[: tied_group_count * nb.GROUP_SIZE] = 1
    advantages = nb.compute_advantages(returns)
    all_advantages = np.broadcast_to(advantages, trajectory.action.shape)
    full_batch = nb.Batch(
        trajectory.observation, trajectory.action, all_advantages, 1.0 * trajectory.valid
    )
    full_batch = jax.tree.map(np.ravel, full_batch)
    make_batch = jax.jit(nb.make_segment_batch, static_argnames="config")
    sampled_batch = make_batch(trajectory, advantages, config)
    expected_gradient = compute_loss_gradient(network.weights, network, full_batch, config)
    sampled_gradient = compute_loss_gradient(network.weights, network, sampled_batch, config)
    error = np.linalg.norm(sampled_gradient - expected_gradient)
    assert error < 0.1 * np.linalg.norm(expected_gradient)


sample_frames = jax.jit(nb.sample_frames, static_argnames="count")


@settings(max_examples=10)
@given(seeds)
def test_frame_with_zero_sampling_weight_contributes_nothing(seed):
    rng = np.random.default_rng(seed)
    sampling_weights = np.float32(rng.random((75, 8192)) ** 20)
    sampling_weights[rng.random(sampling_weights.shape) < 0.8] = 0
    frames, envs, importance_weights = jax.device_get(sample_frames(sampling_weights, count=8192))
    sampled_weights = sampling_weights[frames, envs]
    assert not importance_weights[sampled_weights == 0].any()
    assert sampled_weights @ importance_weights == pytest.approx(sampling_weights.sum(), rel=5e-3)


def test_importance_weights_are_zero_when_all_sampling_weights_are_zero():
    _, _, importance_weights = sample_frames(np.zeros((5, 10)), count=8)
    assert importance_weights.tolist() == [0] * 8


def test_level_batch_has_standardized_discounted_returns_of_valid_frames():
    levels = game.make_levels(ARTICLE, [0], 300)
    noise = np.zeros((300, 1))
    final_state, trajectory = collect_trajectory(
        compute_threshold_logit, 165, levels, game.reset_envs(levels), noise
    )
    batch = nb.make_level_batch(trajectory, Config(discount=0.9))
    frame_count = int(final_state.frame[0])
    assert 95 < frame_count < 300
    rewards = np.full(frame_count, 0.1)
    rewards[94::75] += 5
    rewards[-1] -= 1
    returns = np.array(
        [rewards[f:] @ 0.9 ** np.arange(frame_count - f) for f in range(frame_count)]
    )
    expected = (returns - returns.mean()) / returns.std()
    assert np.asarray(batch.advantage[:frame_count]) == pytest.approx(expected, abs=1e-4)
    assert batch.importance_weight.tolist() == [1] * frame_count + [0] * (300 - frame_count)


def test_rmsprop_divides_by_root_of_running_mean_square(monkeypatch):
    monkeypatch.setattr(nb, "RMSPROP_DECAY", 0.75)
    weights, mean_square = nb.apply_rmsprop(
        np.ones(3), np.array([4, 0, 4.0]), np.array([2, -3, 5]), 0.5
    )
    assert mean_square.tolist() == [4, 9, 9.25]
    assert weights.tolist() == pytest.approx([0.5, 1.5, 1 - 2.5 / math.sqrt(9.25)])


def train_genome(genome, task):
    run = nb.Run(task.config, generation=4)
    rng = np.random.default_rng(0)
    (trained,) = task.train_genomes([genome], run, nb.InnovationTracker([genome]), rng)
    return trained


def optimize_genome(genome, task):
    """Run one optimization, and no candidate search."""
    run = nb.Run(task.config, generation=4)
    rng = np.random.default_rng(0)
    (trained,), _ = nb.optimize_genomes([genome], task.update_count, run, task, rng)
    return trained


def test_exploration_flaps_with_probability_sigmoid_of_logit_over_temperature(task):
    genome = make_genome({}, (BIAS, OUTPUT, -SMALL_CONFIG.temperature * math.log(9)))
    run = nb.Run(replace(SMALL_CONFIG, learning_rate=0, head_start=0), generation=1)
    _, batches = nb.optimize_genomes(
        [genome], task.update_count, run, task, np.random.default_rng(0)
    )
    # P(flap) is 0.1, and a flap's sampling weight is 9 times a wait's, so the two are equally
    # frequent in a batch. With noise of scale 1, flaps would be 80% of it.
    assert batches.action.mean() == pytest.approx(0.5, abs=0.1)


def test_training_improves_fitness_and_changes_only_active_genes(untrained_genome, task):
    trained = optimize_genome(untrained_genome, task)
    segments = sample_segments_for_elite(task, None, SMALL_CONFIG.drill_count)
    before, after = nb.evaluate_genomes([untrained_genome, trained], segments, task)
    assert after.fitness > before.fitness + 0.1
    changed = [i for i in untrained_genome.genes if trained.genes[i] != untrained_genome.genes[i]]
    assert changed == [0, 1, 2, 3, 4, 5]  # gene 6 has no path to the output


@pytest.mark.parametrize(
    ("generation", "age", "expected_rate"), [(1, 0, 0.9), (4, 0, 0.5), (1, 15, 0.3)]
)
def test_learning_rate_decays_with_age_and_within_an_optimization(generation, age, expected_rate):
    config = Config(learning_rate=0.1, head_start=0.8, final_rate=0.25)
    learning_rates = nb.compute_learning_rates(3, nb.Run(config, generation, age=age))
    assert learning_rates == pytest.approx(expected_rate * np.array([1, 0.5, 0.25]))


@pytest.mark.parametrize(
    ("updates", "candidates", "expected_change"),
    [
        (0, 0, 0),
        (3, 0, 1 + 0.5 + 0.25),
        (0, 8, 0),
        (1, 8, 1),
        (5, 8, (1 + 0.5 + 0.25) + (1 + 0.25)),  # one optimization on each side of the search
    ],
)
def test_learner_performs_configured_number_of_updates(
    monkeypatch, updates, candidates, expected_change
):
    # With a constant gradient, each RMSProp update changes a weight by the learning rate.
    monkeypatch.setattr(nb, "compute_reinforce_loss", lambda weights, *_: -weights.sum())
    config = Config(learning_rate=1, head_start=0, final_rate=0.25, max_hidden=0, batch_size=1)
    task = make_lazy_task(replace(config, updates=updates, candidates=candidates, level_count=1))
    trained = train_genome(make_genome({}, (BIAS, OUTPUT, 0.0)), task)
    assert trained.genes[0].weight == pytest.approx(expected_change, abs=1e-4)


def test_zero_updates_leave_weights_unchanged(untrained_genome):
    task = make_lazy_task(Config(candidates=0, updates=0))
    assert train_genome(untrained_genome, task).genes == untrained_genome.genes


def test_gpu_and_cpu_settings_give_equal_episodes_and_weights(untrained_genome, monkeypatch):
    config = Config(population=2, max_hidden=1, level_count=4, max_frames=200, batch_size=2)
    connected = untrained_genome.genes | {7: Gene(77, OUTPUT, 0.5)}
    genomes = [untrained_genome, replace(untrained_genome, genes=connected)]

    def evaluate_and_optimize():
        task = make_lazy_task(config)
        run = nb.Run(config, generation=1)
        trained, _ = nb.optimize_genomes(genomes, 1, run, task, np.random.default_rng(0))
        final_states = [elite.final_states for elite in nb.evaluate_elites(genomes, 0, task)]
        results = game.evaluate(nb.policy, genomes[1].network, seeds=range(4), frames=200)
        return final_states, results, nb.stack_networks(trained, config).weights

    mock_cpu_backend(monkeypatch)
    cpu_states, cpu_results, cpu_weights = evaluate_and_optimize()
    mock_gpu_backend(monkeypatch)
    gpu_states, gpu_results, gpu_weights = evaluate_and_optimize()
    assert gpu_results == cpu_results
    assert_trees_are_close(gpu_states, cpu_states)
    assert gpu_weights == pytest.approx(cpu_weights, abs=1e-3)
    assert not np.array_equal(cpu_weights, nb.stack_networks(genomes, config).weights)


def test_gpu_settings_compute_every_activation(monkeypatch):
    mock_gpu_backend(monkeypatch)
    genes = ("height", 7, 1.3), ("gap", 7, -0.8), (7, OUTPUT, 2.0)
    genomes = [make_genome({7: activation}, *genes) for activation in nb.ACTIVATIONS]
    networks = nb.stack_networks(genomes, Config(max_hidden=1))
    inputs = sample_inputs(2)
    logits = game.compile_for_population(nb.activate_network, len(genomes), 1)(networks, inputs)
    expected = [[compute_expected_logit(genome, x) for x in inputs.T] for genome in genomes]
    assert logits == pytest.approx(np.array(expected), abs=2e-5)


@pytest.mark.parametrize("mock_backend", [mock_gpu_backend, mock_cpu_backend])
def test_program_for_200_nodes_is_not_much_longer_than_for_20(monkeypatch, mock_backend):
    def count_program_lines(hidden_capacity):
        network = nb.build_network(make_genome({}), hidden_capacity)
        # A new function each time, because JAX would reuse a trace made with the other backend.
        program = jax.jit(partial(nb.policy)).lower(network, sample_observations(2))
        return program.as_text().count("\n")

    mock_backend(monkeypatch)
    assert count_program_lines(200) < 2 * count_program_lines(20)


def test_candidate_search_multiplies_matrices_at_highest_precision(untrained_genome):
    batch = nb.Batch(sample_observations(8), np.full(8, True), np.ones(8), np.ones(8))
    search = (untrained_genome.network, batch, nb.sample_candidates(4, np.random.default_rng(0)))
    program = jax.jit(nb.select_best_candidate).lower(search).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_candidate_search_finds_missing_feature_and_installation_preserves_logit(untrained_genome):
    observation = sample_observations(4096)
    inputs = np.asarray(nb.compute_inputs(untrained_genome.network, observation))
    candidates = nb.sample_candidates(2048, np.random.default_rng(0))
    # The actions are random, so the feature can be found only from their advantages.
    flap = np.random.default_rng(2).random(4096) < 0.5
    advantage = np.where(flap == (np.sin(20 * inputs[2]) > 0), 1.0, -1.0)
    batch = nb.Batch(observation, flap, advantage, np.ones(4096))
    search = (untrained_genome.network, batch, candidates)
    best_candidate, _ = jax.jit(nb.select_best_candidate)(search)
    extended = nb.install_candidate(
        untrained_genome, best_candidate, nb.InnovationTracker([untrained_genome])
    )
    weights = {gene.src: gene.weight for gene in extended.genes.values() if gene.dst == 78}
    assert extended.hidden[78] == "sin"
    assert abs(weights["gap"]) == pytest.approx(20, abs=2)
    expected_logit = compute_expected_logit(untrained_genome, inputs[:, 0])
    assert compute_expected_logit(extended, inputs[:, 0]) == expected_logit


def test_overflow_in_one_node_does_not_corrupt_other_nodes():
    genes = (BIAS, 7, 1e30), (7, 8, 1.0), (8, 9, 2.0), (9, OUTPUT, 3.0)
    genome = make_genome({7: "square", 8: "tanh", 9: "add"}, *genes)
    assert activate_network(genome.network, sample_inputs(1)).item() == pytest.approx(6)


@pytest.mark.parametrize("mock_backend", [mock_gpu_backend, mock_cpu_backend])
def test_overflow_in_unused_product_does_not_corrupt_gradient(monkeypatch, mock_backend):
    mock_backend(monkeypatch)
    genes = [(source, OUTPUT, 1e12) for source in SOURCE_NODES]  # their product overflows
    network = make_genome({}, *genes).network
    inputs = sample_inputs(1)

    def compute_logit(weights):
        return nb.activate_network(replace(network, weights=weights), inputs)[0]

    gradient = jax.jit(jax.grad(compute_logit))(network.weights)
    assert gradient[-1, : len(SOURCE_NODES)].tolist() == pytest.approx([*inputs[:, 0], 1])


def test_overflowing_genome_keeps_finite_weights_and_never_ranks_first(task):
    chain_genes = [(n, n + 1, 90.0) for n in range(7, 12)]
    boundary_genes = [(BIAS, 7, 90.0), (12, OUTPUT, 1.0), (11, OUTPUT, -1.0)]
    overflowing = make_genome(dict.fromkeys(range(7, 13), "square"), *chain_genes, *boundary_genes)
    trained = train_genome(overflowing, task)
    assert np.isfinite([gene.weight for gene in trained.genes.values()]).all()
    finite_genome = nb.load_genome(ARTICLE_FILE)
    elites = nb.evaluate_elites([trained, finite_genome, overflowing], 1, task)
    assert nb.sort_by_fitness(elites)[0].genome is finite_genome


# ── neatbird.py: generations ──────────────────────────────────────────────────────────────────────


@pytest.mark.parametrize("mean_return", [-5, 5])
def test_smaller_genome_has_higher_fitness_at_equal_return(mean_return):
    genes = [(src, OUTPUT, 1.0) for src in SOURCE_NODES]
    small = make_genome({}, *genes[:2])
    large = make_genome({}, *genes)
    small_fitness = nb.compute_fitness(small, mean_return, Config())
    large_fitness = nb.compute_fitness(large, mean_return, Config())
    assert small_fitness > large_fitness


def test_parent_probability_decays_geometrically_with_rank():
    rng = np.random.default_rng(0)
    species = make_species(*range(9))  # each "genome" is its own rank
    counts = np.bincount([nb.select_parent(species, rng) for _ in range(20_000)])
    assert counts[1] / counts[0] == pytest.approx(nb.RANK_DECAY, rel=0.1)
    assert counts[2] / counts[1] == pytest.approx(nb.RANK_DECAY, rel=0.1)


def make_next_population(config, species, hall_of_fame=(), seed=0):
    run = nb.Run(config, 1, species, list(hall_of_fame))
    tracker = nb.InnovationTracker(run.get_genomes())
    return nb.reproduce(run, tracker, nb.SegmentTask(config), np.random.default_rng(seed))


@given(populations, seeds, st.integers(1, 12))
def test_child_has_capacity_for_one_more_hidden_node(population, seed, max_hidden):
    config = replace(HIGH_MUTATION_CONFIG, max_hidden=max_hidden, population=6)
    _, *children = make_next_population(config, [make_species(*population)], seed=seed)
    for child in children:
        assert len(child.hidden) < max_hidden
        assert child.genes == nb.get_active_genes(child)


def make_single_gene_genomes(genome_count):
    """Genome i has only gene i, so a child's genes identify its parents."""
    return [Genome({}, {i: Gene(INPUT_NAMES[i], OUTPUT, 1.0)}) for i in range(genome_count)]


@pytest.mark.parametrize(("probability", "expected_count"), [(0, 49), (1, 0)])
def test_extinction_reassigns_offspring_to_best_species(monkeypatch, probability, expected_count):
    monkeypatch.setattr(nb, "INTERSPECIES_PROBABILITY", 0)
    best, worst, archived = make_single_gene_genomes(3)
    species = [make_species(best), make_species(worst)]
    hall_of_fame = make_species(archived)
    config = Config(extinction_chance=probability, split_chance=0, connect_chance=0)
    genomes = make_next_population(config, species, hall_of_fame)
    assert len(genomes) == 100
    assert best in genomes
    assert archived in genomes
    assert sum(1 in genome.genes for genome in genomes) == expected_count


@pytest.mark.parametrize("probability", [0, 0.5, 1])
def test_interspecies_crossover_occurs_with_configured_probability(probability):
    species = [make_species(genome) for genome in make_single_gene_genomes(2)]
    config = Config(population=2000, crossover_chance=probability)
    config = replace(config, extinction_chance=0, split_chance=0, connect_chance=0)
    genomes = make_next_population(config, species)
    hybrids = [genome for genome in genomes if len(genome.genes) == 2]
    # Half of the elites belong to the other species.
    expected = probability * nb.INTERSPECIES_PROBABILITY / 2
    assert len(hybrids) / len(genomes) == pytest.approx(expected, abs=0.03)


LONG_CONFIG = replace(SMALL_CONFIG, generations=8)


@pytest.fixture(scope="module")
def runs(task):
    return list(evolve_with_task(task, LONG_CONFIG))


def test_candidate_search_adds_high_gain_nodes_and_champion_scores_above_40(runs):
    champion = runs[-1].champion
    genes = champion.genome.genes.values()
    high_gain_nodes = {gene.dst for gene in genes if gene.dst != OUTPUT and abs(gene.weight) > 10}
    assert len(high_gain_nodes) >= 2
    assert len(champion.genome.hidden) <= 6
    assert champion.score > 40


def test_species_are_ranked_by_elite_fitness_on_full_levels(runs, task):
    for run in runs:
        elites = nb.get_elites(run.species)
        reevaluated = nb.evaluate_elites(nb.get_genomes(elites), run.generation, task)
        expected = sorted((elite.fitness for elite in reevaluated), reverse=True)
        assert [elite.fitness for elite in elites] == pytest.approx(expected)
        for _, *others in run.species:
            assert others == nb.sort_by_fitness(others)


def test_hall_of_fame_holds_best_distinct_elites(runs):
    elites = [species[0] for run in runs for species in run.species]
    distinct_genomes = []
    for elite in nb.sort_by_fitness(elites):
        if elite.genome not in distinct_genomes:
            distinct_genomes.append(elite.genome)
    assert [elite.genome for elite in runs[-1].hall_of_fame] == distinct_genomes[:5]


def test_unchanged_elite_is_not_duplicated_in_hall_of_fame():
    old, new = make_single_gene_genomes(2)
    hall_of_fame = nb.update_hall_of_fame(
        [nb.Individual(old, 1)], [make_species(replace(old)), make_species(new)]
    )
    assert [elite.genome for elite in hall_of_fame] == [old, new]


@pytest.mark.parametrize(
    ("settings", "expected_indices"),
    [
        ({}, [2, 4]),
        ({"learners": 3}, [2, 1, 0, 4, 3]),
        ({"candidates": 0}, [0, 4]),  # no candidate search, so capacity is ignored
    ],
)
def test_learners_are_fittest_species_members_with_node_capacity(settings, expected_indices):
    small = make_genome({})
    full = make_genome({7: "sin"})
    members = [(full, 9), (small, 1), (small, 2), (full, 3), (full, 4)]
    population = [nb.Individual(genome, fitness) for genome, fitness in members]
    all_species = [nb.sort_by_fitness(population[:3]), nb.sort_by_fitness(population[3:])]
    learners = nb.select_learners(all_species, nb.SegmentTask(Config(max_hidden=1, **settings)))
    assert [population.index(learner) for learner in learners] == expected_indices


def test_generation_trains_selected_learners(runs, task, monkeypatch):
    selection_calls = record_calls(monkeypatch, nb, "select_learners")
    training_calls = record_calls(monkeypatch, task, "train_genomes")
    run = next(evolve_with_task(task, runs[0]))
    assert training_calls[0].args[0] == nb.get_genomes(selection_calls[0].result)
    assert run.history[-1].accepted + run.history[-1].reverted == len(run.species)


@pytest.mark.parametrize(("relative_drop", "expected_accepted"), [(0.99, True), (1.01, False)])
def test_learner_is_rolled_back_when_fitness_drop_exceeds_allowed_loss(
    runs, task, monkeypatch, relative_drop, expected_accepted
):
    learners = []
    trained = []

    def mock_train_genomes(genomes, *_):
        learners.extend(genomes)
        trained.extend(replace(genome) for genome in genomes)
        return trained

    def mock_evaluate_genomes(genomes, *_):
        fitness = 1 - relative_drop * LONG_CONFIG.allowed_loss if genomes is trained else 1
        return [nb.Individual(genome, fitness) for genome in genomes]

    monkeypatch.setattr(task, "train_genomes", mock_train_genomes)
    monkeypatch.setattr(nb, "evaluate_genomes", mock_evaluate_genomes)
    run = next(evolve_with_task(task, runs[0]))
    elites = {species[0].genome for species in run.species}
    assert elites == set(trained if expected_accepted else learners)
    assert run.history[-1].accepted == (len(learners) if expected_accepted else 0)


@pytest.mark.parametrize(
    ("population", "learners", "expected_learner_count"), [(300, 1, 5), (12, 100, 12)]
)
def test_generation_trains_configured_number_of_learners(
    population, learners, expected_learner_count
):
    run = next(nb.evolve(replace(FAST_CONFIG, population=population, learners=learners)))
    assert len(run.get_genomes()) == population + len(run.hall_of_fame)
    assert run.history[0].accepted + run.history[0].reverted == expected_learner_count


def test_new_topologies_need_no_compilation(runs, monkeypatch):
    generations = nb.evolve(runs[1])
    next(generations)
    traces = record_calls(monkeypatch, nb, "activate_network")
    assert next(generations).generation == 4
    assert not traces


@pytest.mark.parametrize("thread_count", [1, 32])
def test_run_is_independent_of_thread_count(runs, task, monkeypatch, thread_count):
    monkeypatch.setattr(game, "THREAD_COUNT", thread_count)
    repeated = next(evolve_with_task(task, runs[0]))
    assert nb.serialize_run(repeated) == nb.serialize_run(runs[1])


def test_run_on_one_core_equals_run_on_all_cores(request):
    if not hasattr(os, "sched_setaffinity") or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("requires CPU affinity and at least two cores")
    if game.is_gpu_backend():
        pytest.skip("a GPU's results do not depend on the CPU's cores")
    script = f"""
import json, os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from neatbird import Config, evolve, serialize_run
print(json.dumps(serialize_run(next(evolve({LONG_CONFIG!r})))))
"""
    process = run_python("-c", script, PJRT_NPROC=None)  # importing `game` set it in this process
    expected = nb.serialize_run(request.getfixturevalue("runs")[0])
    assert json.loads(process.stdout) == json.loads(json.dumps(expected))


def test_fitness_is_independent_of_other_genomes_in_population(runs, task):
    genomes = runs[-1].get_genomes()[: SMALL_CONFIG.population]
    segments = sample_segments_for_elite(task, None, SMALL_CONFIG.drill_count)
    together = nb.evaluate_genomes(genomes, segments, task)
    for index in (0, 17, -1):
        (alone,) = nb.evaluate_genomes([genomes[index]], segments, task)
        assert alone.fitness == pytest.approx(together[index].fitness)


@pytest.mark.parametrize("hidden_count", [1, 6, 7, 13])
def test_stacked_networks_of_different_sizes_keep_their_logits(hidden_count):
    nodes = range(7, 7 + hidden_count)
    chain_genes = [(src, dst, 1.1) for src, dst in itertools.pairwise(["gap", *nodes, OUTPUT])]
    chain = make_genome(dict.fromkeys(nodes, "sin"), *chain_genes)
    genomes = [make_genome({}, ("speed", OUTPUT, 2.0)), chain]
    networks = nb.stack_networks(genomes, Config(max_hidden=12))
    inputs = sample_inputs(8)
    for index, genome in enumerate(genomes):
        logits = activate_network(game.index_tree(networks, index), inputs)
        expected = [compute_expected_logit(genome, x) for x in inputs.T]
        assert logits.tolist() == pytest.approx(expected, abs=1e-4)


ARTICLE_RECIPE = nb.RECIPES["article"]
ARTICLE_CONFIG = Config(**ARTICLE_RECIPE, population=20, generations=6, course="classic")


def test_article_recipe_trains_every_genome_and_rolls_back_any_fitness_drop(monkeypatch):
    rollback_calls = record_calls(monkeypatch, nb, "roll_back_learners")
    level_calls = record_calls(monkeypatch, game, "make_levels")
    *_, run = nb.evolve(ARTICLE_CONFIG)
    for call in rollback_calls:
        assert len(call.result) == 20
        assert all(after.fitness >= before.fitness for before, after in call.result.items())
    assert 0 < sum(row.reverted for row in run.history) < 6 * 20
    assert run.champion.final_states.score.shape == (3,)  # one per selection level
    selection_seeds = nb.Task(ARTICLE_CONFIG).sample_level_seeds()
    training_seeds = level_calls[-1].args[1]
    assert len(set(training_seeds) - set(selection_seeds)) == 4
    assert run.champion.score == 13  # the maximum score in 1,000 frames


def test_neat_recipe_grows_nodes_without_gradient_or_candidate_search(monkeypatch):
    gradient_calls = record_calls(monkeypatch, nb, "compute_reinforce_loss")
    search_calls = record_calls(monkeypatch, nb, "select_best_candidate")
    overrides = {"population": 30, "generations": 8, "level_count": 20}
    first, *_, last = nb.evolve(Config(**nb.RECIPES["neat"] | overrides))
    assert not gradient_calls
    assert not search_calls
    assert not any(genome.hidden for genome in first.get_genomes())
    assert any(genome.hidden for genome in last.get_genomes())


def test_training_on_full_levels_improves_score(untrained_genome):
    config = Config(**ARTICLE_RECIPE | {"updates": 100, "batch_size": 16, "level_count": 64})
    config = replace(config, course="classic", max_frames=300)
    task = make_lazy_task(config)
    trained = train_genome(untrained_genome, task)
    assert evaluate_genome(untrained_genome, task).score == 0
    assert evaluate_genome(trained, task).score > 2.5  # the maximum is 3


@pytest.mark.usefixtures("shared_tasks")
def test_recipe_run_resumes_identically_with_different_thread_count(run_main, monkeypatch):
    flags = ["--recipe", "article", "--population", 20, "--course", "classic", "--pg-seed", 0]
    run_main(nb, *flags, "--generations", 2, "--out", "complete")
    monkeypatch.setattr(game, "THREAD_COUNT", 32)
    run_main(nb, *flags, "--generations", 1, "--out", "resumed")
    run_main(nb, "--resume", "--generations", 2, "--out", "resumed")
    assert read_directory("resumed") == read_directory("complete")


FIRST_ROW = nb.HistoryRow(1, 0, 0, 0, 0, 0, "1", 1, 0)


@pytest.fixture
def mock_training(monkeypatch):
    """Replace training and the final test. Return the Config of each run that a command starts."""
    configs = []

    def record_config(run):
        configs.append(run.config)
        species = make_species(make_genome({}))
        return [replace(run, species=[species], hall_of_fame=species, history=[FIRST_ROW])]

    monkeypatch.setattr(nb, "evolve", record_config)
    monkeypatch.setattr(game, "evaluate_on_test_set", lambda *_: None)
    return configs


def test_resume_compares_recipe_like_other_settings(run_main, get_error_message, mock_training):
    flags = ["--recipe", "article", "--max-frames", 3000]
    run_main(nb, *flags)
    run_main(nb, "--resume", *flags)
    assert mock_training == [Config(**ARTICLE_RECIPE | {"max_frames": 3000})] * 2
    assert "max_frames must be 3000, not 1000" in get_error_message(nb, "--resume", *flags[:2])
    run_main(nb, "--set", "updates=0", "candidates=0", "penalty=0", "--out", "b")
    message = get_error_message(nb, "--resume", "--recipe", "neat", "--out", "b")
    assert "perturb_sigma must be 0.005, not 0.5" in message


@pytest.mark.parametrize("trainer", [nb, ga])
@pytest.mark.usefixtures("shared_tasks")
def test_training_without_watch_runs_in_main_thread(run_main, monkeypatch, trainer):
    def stop_training(*_):
        raise InterruptedError(threading.current_thread().name)

    monkeypatch.setattr(trainer, "compute_fitness", stop_training)
    with pytest.raises(SystemExit, match=threading.current_thread().name):
        run_main(trainer, *(FAST_FLAGS if trainer is nb else []))


@pytest.mark.skipif(os.name == "nt", reason="parses a POSIX command line")
@pytest.mark.parametrize("directory", ["./-x", "./~", "a b"])
def test_printed_resume_command_resumes_run(run_main, mock_training, directory):
    output = run_main(nb, "--seed", 7, "--out", directory)
    interpreter, _, *arguments = shlex.split(re.search("--generations: (.*)", output)[1])
    assert interpreter == sys.executable  # no environment is active after `uv run`
    run_main(nb, *arguments)
    assert mock_training == [Config(seed=7)] * 2


def test_curve_plots_scores_and_champion_size(runs):
    run = runs[-1]
    nb.save_run(run, Path())
    root = ElementTree.parse("curve.svg").getroot()
    curves = {path.findtext("{*}title"): path.get("d") for path in root.findall("{*}path")}
    for column in ("champion_score", "mean_score", "champion_hidden", "champion_genes"):
        points = re.findall(r"\S+,\S+", curves[column])
        heights = [-float(point.split(",")[1]) for point in points]
        values = [getattr(row, column) for row in run.history]
        assert np.corrcoef(heights, values)[0, 1] > 0.999


@pytest.mark.usefixtures("shared_tasks")
def test_three_generations_outscore_article_and_log_matches_evaluation(run_main, task):
    directory = Path("dossier été")
    log = run_main(nb, "--generations", 3, "--population", 30, "--out", directory)
    report = read_json(directory / "exam.json")
    assert report["summary"]["mean"] > 28  # the article's champion scores 20.1
    evaluated = run_main(nb, "evaluate", "--genome", directory / "best_genome.json", "--json")
    assert evaluated == json.dumps(report) + "\n"

    genome = nb.load_genome(directory / "best_genome.json")
    assert str(genome) in log
    score = evaluate_genome(genome, task).score
    rows = list(csv.DictReader((directory / "history.csv").read_text().splitlines()))
    assert float(rows[2]["champion_score"]) == score
    assert f"champion {score:4.1f}" in log

    extended_results = game.evaluate(nb.policy, genome.network, seeds=game.EXTENDED_TEST_SEEDS)
    scores = [result.pipes_cleared for result in extended_results]
    assert f"{np.mean(scores):.1f} +- {np.std(scores) / 1000**0.5:.1f}" in log
    for name in ("curve.svg", "best_genome.svg"):
        assert ElementTree.parse(directory / name).getroot().tag.endswith("svg")


def make_gap_set(levels):
    return set(zip(levels.top.ravel(), levels.gap.ravel(), strict=True))


def test_only_configured_seeds_are_used():
    task = make_lazy_task(Config(eval_seeds=(5, 6), pg_seed=7))
    genome = nb.load_genome(ARTICLE_FILE)
    elite = evaluate_genome(genome, task)
    run = nb.Run(task.config, species=[[elite]])
    rng = np.random.default_rng(0)
    for segments, seeds in [
        (task.sample_evaluation_episodes(run, rng), [5, 6]),
        (task.sample_training_episodes(800, run, rng), [7]),
    ]:
        assert make_gap_set(segments.levels) <= make_gap_set(game.make_levels(ARTICLE, seeds, 5000))
    summary = game.summarise(game.evaluate(nb.policy, genome.network, seeds=[5, 6]))
    assert elite.score == summary["mean"]


def test_classic_champion_stores_its_course_and_clears_1000_pipes(run_main):
    run_main(nb, "--course", "classic", "--generations", 3, "--population", 30, "--out", "a")
    report = json.loads(run_main(nb, "evaluate", "--genome", "a/best_genome.json", "--json"))
    assert report == read_json("a/exam.json")
    assert report["course"] == "classic"
    network = nb.load_genome("a/best_genome.json").network
    results = game.evaluate(nb.policy, network, seeds=range(8), frames=75_020)
    assert (1000, None) in [result[1:] for result in results]


def load_run(directory):
    return nb.load_checkpoint(Path(directory), {})


def read_directory(directory):
    files = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.mark.usefixtures("shared_tasks")
def test_run_keeps_every_champion_after_interruption(run_main, monkeypatch):
    flags = [*FAST_FLAGS, "--generations", 4]
    run_main(nb, *flags, "--out", "complete")
    scores = sorted({row.champion_score for row in load_run("complete").history})
    champion_paths = sorted(Path("complete/champions").iterdir())
    assert [read_json(path)["score"] for path in champion_paths] == scores
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        # Fail after the checkpoint is written and before the remaining files are.
        mock_replace_failure(patch, [champion_paths[-1].name], errno.EIO)
        run_main(nb, *flags, "--out", "resumed")
    run_main(nb, "--resume", "--out", "resumed")
    assert read_directory("resumed") == read_directory("complete")


@pytest.mark.parametrize("name", ["shipped", ARTICLE_FILE])
def test_run_from_genome_preserves_size_accepts_updates_and_never_loses_fitness(name):
    genome = nb.load_genome(name)
    initial_run = nb.start_run(replace(FAST_CONFIG, course="fair", max_hidden=2), genome)
    task = make_lazy_task(initial_run.config)
    *_, final_run = evolve_with_task(task, initial_run)
    initial_genome = initial_run.champion.genome
    expected = game.evaluate(nb.policy, genome.network, "fair")
    assert game.evaluate(nb.policy, initial_genome.network) == expected
    assert initial_genome.course == "fair"
    assert final_run.config.max_hidden == max(2, len(genome.hidden))
    initial_elite = evaluate_genome(initial_genome, task)
    assert final_run.champion.fitness >= initial_elite.fitness
    assert sum(row.accepted for row in final_run.history) >= 3


def test_training_improves_article_champion(task):
    ancestor = nb.load_genome(ARTICLE_FILE)
    *_, run = evolve_with_task(task, replace(SMALL_CONFIG, generations=4), ancestor)
    assert run.champion.score > evaluate_genome(ancestor, task).score + 6


def test_evolve_rejects_ancestor_for_existing_run():
    with pytest.raises(game.UserError, match="ancestor"):
        next(nb.evolve(nb.Run(FAST_CONFIG), nb.load_genome("shipped")))


def test_conflicting_innovation_numbers_are_rejected():
    checkpoint = read_checkpoint_data(1)
    checkpoint["hall"][0]["connections"][0]["innovation"] = 9999
    with pytest.raises(game.UserError, match="one innovation"):
        nb.parse_run(checkpoint)
    with pytest.raises(game.UserError, match="one innovation"):
        nb.start_run(SMALL_CONFIG, make_genome({}, (BIAS, OUTPUT, 1.0), (BIAS, OUTPUT, 1.0)))


@pytest.mark.usefixtures("shared_tasks")
def test_resume_and_watch_do_not_change_output_files(
    run_main, get_error_message, monkeypatch, captions
):
    flags = [*FAST_FLAGS, "--seed", 5]
    run_main(nb, *flags, "--generations", 3, "--out", "complete")
    monkeypatch.setattr(game, "WATCH_FRAMES", 8)
    run_main(nb, *flags, "--generations", 2, "--watch")
    (directory,) = Path("runs").iterdir()
    before = read_directory(directory)
    assert "seed must be 5, not 6" in get_error_message(nb, "--resume", "--seed", 6)
    assert "from 2 to" in get_error_message(nb, "--resume", "--generations", 1)
    message = get_error_message(nb, "--out", directory)
    assert "already contains a run" in message
    message = get_error_message(nb, "evaluate", "--genome", directory / "checkpoint.json")
    assert "a run's checkpoint" in message
    assert "with a higher --generations" in run_main(nb, "--resume")
    assert read_directory(directory) == before
    assert re.findall(r"generation (\d) +champion's mean", " ".join(captions)) == ["1", "2"]
    run_main(nb, "--resume", "--generations", 3, "--seed", 5)
    assert read_directory(directory) == read_directory("complete")


def start_training(script, *arguments):
    """Start `script` in a subprocess, and return the process once it has saved a generation."""
    command = [sys.executable, ROOT / script, "--generations", "9999", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.startup_output = "".join(
        itertools.takewhile(lambda line: "gen " not in line, process.stdout)
    )
    return process


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_sigint_exits_silently_with_valid_checkpoint_and_resume_command_printed():
    flags = ["--population", "5", "--set", "updates=0", "candidates=0", "--out", "a b"]
    with start_training("neatbird.py", *flags) as process:
        process.send_signal(signal.SIGINT)
        stderr = process.communicate()[1]
    assert (process.returncode, stderr) == (130, "")
    assert process.startup_output.endswith("--resume --out './a b'\n")
    assert load_run("a b").history


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fcntl.flock")
@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS])
def test_file_system_without_locks_prints_one_warning(monkeypatch, capsys, error_code):
    def raise_lock_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr("fcntl.flock", raise_lock_error)
    with game.lock_run_directory(Path("a")):
        assert capsys.readouterr().err.count("warning") == 1


def test_run_directory_is_locked_until_writer_is_killed(get_error_message):
    with start_training("ga_baseline.py", "--out", "a") as process:
        try:
            nb.save_run(nb.Run(FAST_CONFIG), Path("a"))
            for command in ([ga], [nb], [nb, "--resume"]):
                assert "another process" in get_error_message(*command, "--out", "a")
        finally:
            process.kill()
    assert "already contains a run" in get_error_message(ga, "--out", "a")


@pytest.mark.usefixtures("shared_tasks")
def test_unwritable_csv_or_svg_does_not_stop_run(run_main, monkeypatch):
    mock_replace_failure(monkeypatch, ["history.csv", "curve.svg", "best_genome.svg"], errno.EACCES)
    assert "Next:" in run_main(nb, *FAST_FLAGS, "--generations", 2, "--out", "a")
    assert len(load_run("a").history) == 2
    assert not Path("a/history.csv").exists()


@pytest.mark.usefixtures("shared_tasks")
def test_disk_full_error_names_file(get_error_message, monkeypatch):
    mock_replace_failure(monkeypatch, ["best_genome.json"], errno.ENOSPC)
    assert "best_genome.json' (No space" in get_error_message(nb, *FAST_FLAGS, "--out", "a")


# ── Modified modules, in a file or in a notebook ──────────────────────────────────────────────────

# With split_chance=1 every child gains a node, so a change to ACTIVATIONS affects the run.
FIXED_SEED_CONFIG = replace(FAST_CONFIG, split_chance=1, eval_seeds=tuple(range(20)))
ACTIVATIONS_WITHOUT_SIGMOID = {
    name: function for name, function in nb.ACTIVATIONS.items() if name != "sigmoid"
}


def assert_logged_score_matches_evaluation(run):
    genome = run.champion.genome
    config = run.config
    results = game.evaluate(nb.policy, genome.network, config.course, config.eval_seeds)
    assert run.history[-1].champion_score == pytest.approx(game.summarise(results)["mean"])


@pytest.fixture(scope="module")
def baseline_run():
    """A run completed in this process before any module is patched."""
    return list(nb.evolve(FIXED_SEED_CONFIG))[-1]


def compute_softsign(x):
    return x / (1 + abs(x))


@pytest.mark.parametrize(
    "apply_patch",
    [
        lambda patch: patch.setitem(nb.ACTIVATIONS, "tanh", compute_softsign),
        lambda patch: patch.setattr(nb, "ACTIVATIONS", ACTIVATIONS_WITHOUT_SIGMOID),
        lambda patch: patch.setattr(game, "MAX_GAP", 150),
        lambda patch: patch.setattr(game, "PIPE_SPEED", 8),
        lambda patch: patch.setattr(nb, "OBSERVATIONS", nb.OBSERVATIONS[:2] + nb.OBSERVATIONS[3:]),
    ],
    ids=["replaced tanh", "no sigmoid", "narrow gaps", "fast pipes", "no gap size"],
)
def test_run_uses_modified_module_state(baseline_run, monkeypatch, apply_patch):
    apply_patch(monkeypatch)
    *_, run = nb.evolve(FIXED_SEED_CONFIG)
    assert nb.serialize_run(run) != nb.serialize_run(baseline_run)
    assert_logged_score_matches_evaluation(run)


def test_activation_and_course_can_be_added_at_runtime(baseline_run, monkeypatch):
    monkeypatch.setitem(nb.ACTIVATIONS, "softsign", compute_softsign)
    monkeypatch.setattr(nb, "CANDIDATE_ACTIVATIONS", ("softsign",))
    monkeypatch.setitem(
        COURSES, "uniform", game.Course("uniform", NEATBIRD, game.generate_uniform_gaps)
    )
    *_, run = nb.evolve(replace(FIXED_SEED_CONFIG, course="uniform", split_chance=0))
    genomes = [elite.genome for elite in nb.parse_run(nb.serialize_run(run)).hall_of_fame]
    assert {name for genome in genomes for name in genome.hidden.values()} == {"softsign"}
    assert_logged_score_matches_evaluation(run)


def test_gradient_uses_patched_return_function_until_it_is_restored(
    baseline_run, untrained_genome, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(
            nb, "compute_segment_returns", lambda _, states, __: 0 * states.episode_return
        )
        trained = optimize_genome(untrained_genome, make_lazy_task(FIXED_SEED_CONFIG))
        assert trained.genes == untrained_genome.genes
    *_, run = nb.evolve(FIXED_SEED_CONFIG)
    assert nb.serialize_run(run) == nb.serialize_run(baseline_run)


def standardize_returns(returns):
    """Standardize each group, as many tutorials do. A group of equal returns gives 0 / 0."""
    groups = returns.reshape(-1, nb.GROUP_SIZE)
    centered = groups - groups.mean(axis=1, keepdims=True)
    return (centered / groups.std(axis=1, keepdims=True)).ravel()


def test_nonfinite_gradient_is_skipped_with_warning(monkeypatch, capsys):
    monkeypatch.setattr(nb, "compute_advantages", standardize_returns)
    genome = nb.load_genome("shipped")
    task = make_lazy_task(FIXED_SEED_CONFIG)
    for _ in range(2):
        assert np.array_equal(optimize_genome(genome, task).network.weights, genome.network.weights)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "a gradient was not finite" in warning


def test_candidate_with_nonfinite_correlation_is_skipped_with_warning(
    untrained_genome, monkeypatch, capsys
):
    monkeypatch.setitem(nb.ACTIVATIONS, "log", jnp.log)
    monkeypatch.setattr(nb, "CANDIDATE_ACTIVATIONS", ("log", "tanh"))
    trained = train_genome(untrained_genome, make_lazy_task(FIXED_SEED_CONFIG))
    assert trained.hidden[78] == "tanh"
    (warning,) = capsys.readouterr().err.splitlines()
    assert "correlation was not finite" in warning


def test_unmodified_run_prints_no_warning(capsys):
    list(nb.evolve(replace(FIXED_SEED_CONFIG, batch_size=1024)))
    assert not capsys.readouterr().err


def test_nonfinite_return_raises_error(untrained_genome):
    with pytest.raises(game.UserError, match="return is nan"):
        nb.compute_fitness(untrained_genome, math.nan, SMALL_CONFIG)


def test_debug_nans_traceback_includes_function_inside_compiled_loop():
    def compute_self_ratio(x):
        return x / x

    with jax.debug_nans(True), pytest.raises(FloatingPointError) as error:
        game.compile_function(partial(jax.lax.map, compute_self_ratio))(np.float32([1, 0]))
    assert "compute_self_ratio" in [entry.name for entry in error.traceback]


def test_debug_nans_blames_loss_that_has_nan(monkeypatch, untrained_genome):
    compute_loss = nb.compute_reinforce_loss

    def compute_invalid_loss(weights, *arguments):
        return compute_loss(weights, *arguments) * jnp.log(-1 - weights.sum() ** 2)

    monkeypatch.setattr(nb, "compute_reinforce_loss", compute_invalid_loss)
    task = make_lazy_task(Config(updates=1, batch_size=1, max_hidden=1, level_count=1))
    task.episode_frames = 2  # too short for a death, so every sampling weight is 0
    jax.config.update("jax_debug_nans", True)  # in every thread, as JAX_DEBUG_NANS=1 does
    try:
        with pytest.raises(FloatingPointError) as error:
            optimize_genome(untrained_genome, task)
    finally:
        jax.config.update("jax_debug_nans", False)
    assert "compute_invalid_loss" in [entry.name for entry in error.traceback]


def test_resumed_run_reevaluates_hall_of_fame(baseline_run, monkeypatch):
    monkeypatch.setattr(game, "PIPE_SPEED", 8)
    checkpoint = nb.serialize_run(
        replace(baseline_run, config=replace(FIXED_SEED_CONFIG, generations=3))
    )
    checkpoint["hall"][0].update(fitness=1e9, score=53.0)
    assert_logged_score_matches_evaluation(next(nb.evolve(nb.parse_run(checkpoint))))


def test_genome_inputs_are_matched_to_observations_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(nb, "OBSERVATIONS", [nb.OBSERVATIONS[i] for i in (4, 1, 0)])
        genes = ("height", 9, -2.0), ("speed", 9, 1.0), ("distance", 9, 0.1), (BIAS, 9, -1.0)
        genome = make_genome({9: "tanh"}, *genes, (9, OUTPUT, 1.0))
        nb.save_genome(genome, "x.json")
        expected = game.evaluate(nb.policy, genome.network)
        with pytest.raises(game.UserError, match="OBSERVATIONS, must be .* not 'gap'"):
            nb.load_genome(ARTICLE_FILE)
    assert game.evaluate(nb.policy, nb.load_genome("x.json").network) == expected
    assert game.summarise(expected)["mean"] > 1


def test_sixth_input_requires_only_an_observations_entry(run_main, monkeypatch):
    expected_output = run_main(nb, "evaluate")
    sixth_input = nb.InputSpec(
        "next_gap", lambda observation: observation.next_gap / 800, offset=0.25, scale=16
    )
    monkeypatch.setattr(nb, "OBSERVATIONS", [*nb.OBSERVATIONS[:5], sixth_input])
    run_main(nb, *FAST_FLAGS, "--generations", 1, "--out", "a")
    assert "next_gap" in Path("a/best_genome.svg").read_text()
    assert load_run("a").history
    assert run_main(nb, "evaluate") == expected_output


@pytest.mark.parametrize(("gravity", "expected_rewards"), [(15, [1, 0, 0]), (16, [1, 1, 1])])
def test_alignment_reward_depends_on_y_only_if_jumps_are_whole_pixels(
    monkeypatch, gravity, expected_rewards
):
    monkeypatch.setattr(game, "GRAVITY", gravity)
    final_state = game.make_initial_state(game.make_levels(ARTICLE, range(3), 100))
    final_state = final_state._replace(y=np.array([3000, 3005, 3001]))
    returns = nb.compute_segment_returns(NEATBIRD, final_state, Config())
    assert (returns - final_state.alive).tolist() == expected_rewards


@pytest.mark.parametrize(("speed", "expected_tops"), [(5, [113, 468]), (8, [311, 113, 468])])
def test_segment_starts_one_pipe_earlier_at_high_pipe_speed(monkeypatch, speed, expected_tops):
    monkeypatch.setattr(game, "PIPE_SPEED", speed)
    _, midlevel = sample_segments_at_death(pipe_index=2, segment_count=20)
    assert midlevel.levels.top[0].tolist() == expected_tops


def test_neat_trains_and_replays_in_gravity_world(run_main):
    output = run_main(
        nb, "--course", "gravity", "--generations", 2, "--population", 30, "--out", "a"
    )
    assert float(re.search(r"from 3,000,000: (\S+) \+-", output)[1]) > 60  # the maximum is 79
    run_main(nb, "replay", "--genome", "a/best_genome.json", "--max-frames", 9, "--gif", "x.gif")
    with Image.open("x.gif") as gif:
        assert gif.size == ((GA_WORLD.width + game.PANEL_WIDTH) / 2, GA_WORLD.height / 2)


def test_64_bit_jax_gives_identical_run(baseline_run):
    jax.config.update("jax_enable_x64", True)
    try:
        *_, run = nb.evolve(FIXED_SEED_CONFIG)
        assert nb.serialize_run(run) == nb.serialize_run(baseline_run)
    finally:
        jax.config.update("jax_enable_x64", False)


# ── neatbird.py: files, images and commands ───────────────────────────────────────────────────────


@given(populations)
def test_genome_serialization_round_trips(population):
    for genome in population:
        loaded = nb.parse_genome(json.loads(json.dumps(nb.serialize_genome(genome))))
        assert nb.serialize_genome(loaded) == nb.serialize_genome(genome)
        assert loaded.genes == genome.genes


def make_gaussian_genome_data(**overrides):
    """Return -8 o0 + 0.2 o1 - 4 o2 + 0.38 + 0.3 gaussian(4 o3) in the article's file format."""
    output_weights = [("height", -8), ("speed", 0.2), ("gap", -4), (BIAS, 0.38), (7, 0.3)]
    genes = [(src, OUTPUT, weight) for src, weight in output_weights]
    genes.append(("next_height", 7, 4))
    data = nb.serialize_genome(make_genome({7: "gaussian"}, *genes, inputs=IDENTITY_RESCALING))
    common_keys = ("input_count", "output_count", "nodes", "connections")
    return {key: data[key] for key in common_keys} | {"version": 1} | overrides


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [(3, 261), (5, 456), (0, 81)]),
        ({"version": 2, "input_scale": [1] * 5}, [(3, 261), (5, 456), (0, 81)]),
        ({"input_scale": [1] * 5}, [(17, 1309), (5, 466), (0, 85)]),
    ],
    ids=["article format", "version 2", "version 1"],
)
def test_gaussian_activation_follows_file_version(overrides, expected):
    genome = nb.parse_genome(make_gaussian_genome_data(**overrides))
    for loaded in (genome, nb.parse_genome(nb.serialize_genome(genome))):
        results = game.evaluate(nb.policy, loaded.network, seeds=range(3), frames=3000)
        assert [result[1:] for result in results] == expected


def read_checkpoint_data(version):
    return read_json(ROOT / ".ci" / f"checkpoint_v{version}.json")


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoint_from_earlier_release_loads_completely_and_resumes(version):
    def format_genomes(data):
        genomes = map(nb.parse_genome, itertools.chain(data["hall"], *data["clusters"]))
        return sorted(str((genome.hidden, genome.genes)) for genome in genomes)

    def get_fitnesses_and_sizes(data):
        entries = itertools.chain(data["hall"], *data["clusters"])
        return sorted((entry["fitness"], len(entry["connections"])) for entry in entries)

    checkpoint = read_checkpoint_data(version)
    checkpoint["config"]["generations"] += 1
    run = nb.parse_run(checkpoint)
    serialized = nb.serialize_run(run)
    assert format_genomes(serialized) == format_genomes(checkpoint)
    assert get_fitnesses_and_sizes(serialized) == get_fitnesses_and_sizes(checkpoint)
    resumed = next(evolve_with_task(make_lazy_task(run.config), run))
    assert nb.serialize_run(resumed)["history"][:-1] == checkpoint["history"]


def test_gaussian_weights_in_version_1_checkpoint_are_migrated():
    checkpoint = read_checkpoint_data(1)
    checkpoint["hall"] = [make_gaussian_genome_data(input_scale=[1] * 5, fitness=1)]
    checkpoint["clusters"] = [[make_gaussian_genome_data(fitness=1)]]
    assert nb.parse_run(checkpoint).hall_of_fame[0].genome.genes[5].weight == pytest.approx(
        4 / math.sqrt(2)
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_windows_encodings_load_same_genome(encoding):
    text = json.dumps(
        json.loads(ARTICLE_FILE.read_text(), parse_int=float), indent=2, sort_keys=True
    )
    Path("g.json").write_text(text, encoding, newline="\r\n")
    assert nb.load_genome("g.json").genes == nb.load_genome(ARTICLE_FILE).genes


def make_connection_data(src, dst, innovation=99):
    return {"innovation": innovation, "src": src, "dst": dst, "weight": 1, "enabled": True}


@pytest.mark.parametrize(
    ("corrupt_data", "expected_message"),
    [
        (lambda data: data["connections"].append(make_connection_data(144, 144)), "cycle"),
        (lambda data: data["connections"].append(make_connection_data(6, 144)), "cycle"),
        (
            lambda data: data["connections"].append(make_connection_data(144, 2)),
            "dst must be 6 or 144, not 2",
        ),
        (
            lambda data: data["connections"].append(make_connection_data(77, 6)),
            "or 144, not 77",
        ),
        (
            lambda data: data["connections"].append(make_connection_data(3, 6, innovation=0)),
            "duplicate",
        ),
        (lambda data: data["connections"][0].update(weight=math.nan), "connection 0's weight must"),
        (lambda data: data["connections"][0].update(weight=10**400), "3e+38"),
        (lambda data: data["connections"][0].update(src=True), "src must be an integer"),
        (lambda data: data["connections"][0].update(enabled="no"), "True or False"),
        (
            lambda data: data["nodes"][-1].update(activation="<swish>"),
            "not '<swish>'",
        ),
        (lambda data: data["nodes"][2].update(id=2.5), "id must be an integer"),
        (lambda data: data["nodes"].pop(6), "none missing"),
        (lambda data: data["nodes"].extend([{}] * 2000), "from 0 to 2,000"),
        (lambda data: data.update(course="unknown"), "not 'unknown'"),
        (lambda data: data.update(input_count=9), "must have 9 entries"),
        (lambda data: data.update(version=3), "version must be"),
        (lambda data: data.update(input_scale=[1, 2]), "input_scale must have 5 entries"),
        (lambda data: data.update(input_scale="81635"), "input_scale must be a list"),
        (lambda data: data.update(input_scale=None), "input_scale must be a list"),
        (lambda data: data.update(connections={}), "connections must be a list"),
        (lambda data: data["connections"][2].pop("weight"), "key 'weight' is missing"),
        (lambda data: data.pop("connections"), "required key 'connections' is missing"),
        (
            lambda data: data.update(input_names=[*INPUT_NAMES[:4], "wind"]),
            "not 'wind'",
        ),
        (
            lambda data: data["nodes"][6].update(kind="hidden"),
            "node 6's kind must be 'output', not 'hidden'",
        ),
        (lambda data: data["nodes"].append(data["nodes"][-1]), "or duplicated"),
    ],
)
def test_invalid_genome_is_rejected_with_specific_message(
    get_error_message, corrupt_data, expected_message
):
    data = read_json(ARTICLE_FILE)
    corrupt_data(data)
    Path("bad.json").write_text(json.dumps(data))
    assert expected_message in get_error_message(nb, "evaluate", "--genome", "bad.json")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "empty"),
        ('{"version": 1, "no', "truncated"),
        ("[" * 200_000, "while decoding a JSON array"),
        ("[]", "invalid content"),
    ],
    ids=["empty", "truncated", "deeply nested", "list"],
)
def test_malformed_file_is_rejected_with_specific_message(
    get_error_message, text, expected_message
):
    Path("checkpoint.json").write_text(text)
    assert expected_message in get_error_message(nb, "evaluate", "--genome", "checkpoint.json")
    assert expected_message in get_error_message(nb, "--resume", "--out", ".")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--population 1", "population must be an integer from 2"),
        ("--max-frames 94", "from 95"),
        ("--pg-seed 1000000", "to 999,999"),
        ("--eval-seeds 3 -1000000", "eval_seeds"),  # Python's random ignores a seed's sign
        ("--set speed=3", "unknown setting 'speed'"),
        ("--set focus=NaN", "focus must be"),
        ("--set focus=1.5", "from 0 to 1"),
        ("--set updates=2.5", "an integer"),
        ("--set focus", "a number"),
        ("--eval-seeds 1 --set 5", "unknown setting '5'"),
        ("--seed '1 focus=0'", "seed must be an integer"),
        ("--set 'focus=0 updates=2'", "focus must be a number"),
        ("--eval-seeds 1,500", "not '1,500'"),
        ("--set episodes=unknown", "'drills' or 'levels'"),
        ("--set eval_seeds=9,000", "not '9,000'"),
        ("--genome shipped --set max_hidden=3", "at least 6"),
        ("--seed 3 replay", "before its flags"),
        ("--resume", "nothing to resume"),
        ("--course unknown", "must be 'article' or"),
        ("evaluate --genome missing.json", "missing.json"),
        ("evaluate --seed-start 5 --seed-stop 4", "--seed-stop"),
        ("evaluate --seed-stop 1099999 --max-frames 1000000", "1,000,000,000"),
        ("replay --max-frames 2 --gif missing/x.gif", "cannot write"),
        ("draw --output genome.json", ".svg"),
    ],
)
def test_invalid_flag_is_rejected_and_creates_no_files(
    get_error_message, arguments, expected_message
):
    assert expected_message in get_error_message(nb, *shlex.split(arguments))
    assert not os.listdir()


def test_abbreviated_flag_is_rejected(run_main, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_main(nb, "evaluate", "--gen", "shipped")
    # Early releases of Python 3.12 print this error themselves.
    assert "unrecognized arguments: --gen" in f"{exit_info.value} {capsys.readouterr().err}"


@pytest.fixture
def cpu_memory_limit(monkeypatch):
    monkeypatch.setattr(nb, "get_memory_limit", lambda: nb.MAX_MEMORY_BYTES)  # also on a GPU


@pytest.mark.parametrize(
    ("arguments", "expected_setting"),
    [
        ("--set episodes=levels batch_size=2048 updates=1", "batch_size"),
        ("--genome large.json --population 20000", "population"),
        ("--recipe article --set max_hidden=200 batch_size=64", "max_hidden"),
        ("--max-frames 1000000 --set level_count=8192 updates=2000 batch_size=512", "level_count"),
        ("--recipe article --max-frames 1000000 --set max_hidden=16", "max_frames"),
        ("--genome dense.json --population 2000", "population"),
        ("--set updates=2000 batch_size=2048", "updates"),
        ("--population 20000 --set learners=20000", "learners"),
    ],
)
@pytest.mark.usefixtures("cpu_memory_limit", "mock_training")
def test_settings_above_memory_limit_are_rejected_by_name_without_compiling(
    get_error_message, monkeypatch, arguments, expected_setting
):
    monkeypatch.setattr(jax, "jit", pytest.fail)
    hidden = dict.fromkeys(range(7, 107), "tanh")
    nb.save_genome(make_genome(hidden), "large.json")
    genes = [(src, dst, 1.0) for src, dst in itertools.combinations(hidden, 2)]
    nb.save_genome(make_genome(hidden, *genes), "dense.json")
    message = get_error_message(nb, *arguments.split())
    assert "GB of memory" in message
    assert expected_setting in message
    assert sorted(os.listdir()) == ["dense.json", "large.json"]


@pytest.mark.parametrize("thread_count", [6, 32])
@pytest.mark.usefixtures("cpu_memory_limit")
def test_large_learners_are_accepted_and_fit_in_memory_on_any_core_count(monkeypatch, thread_count):
    monkeypatch.setattr(game, "THREAD_COUNT", thread_count)
    config = Config(**ARTICLE_RECIPE | {"max_frames": 5000, "batch_size": 128})
    assert nb.start_run(config).config == config
    calls = record_calls(monkeypatch, game, "compile_for_population")
    task = make_lazy_task(config)
    _, parallel_count, _ = calls[1].args
    assert 1 < parallel_count <= nb.MAX_MEMORY_BYTES / nb.estimate_learner_memory(task)


@pytest.mark.usefixtures("cpu_memory_limit")
def test_memory_limit_applies_to_library_but_not_to_saved_run(run_main, request):
    config = Config(updates=2000, batch_size=2048)
    with pytest.raises(game.UserError, match="GB of memory"):
        next(nb.evolve(config))
    assert nb.start_run(nb.Run(config)).config == config
    configs = request.getfixturevalue("mock_training")
    nb.save_run(nb.Run(config), Path())
    run_main(nb, "--resume", "--out", ".")
    assert configs == [config]


def iterate_json_entries(data):
    """Yield (container, key) for every value nested in the JSON `data`."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(value, dict | list):
            yield from iterate_json_entries(value)


corrupt_values = st.sampled_from([None, True, -1, 0, 2.5, 10**400, math.nan, "", "x", [], [[]], {}])


@settings(max_examples=300)
@given(st.booleans(), st.integers(0, 10**6), corrupt_values)
def test_any_single_corrupt_value_is_rejected_or_loads_finite_weights(is_checkpoint, index, value):
    data = read_checkpoint_data(2) if is_checkpoint else read_checkpoint_data(2)["hall"][0]
    entries = list(iterate_json_entries(data))
    container, key = entries[index % len(entries)]
    container[key] = value
    Path("x.json").write_text(json.dumps(data))
    try:
        loaded = game.read_json(Path("x.json"), nb.parse_run if is_checkpoint else nb.parse_genome)
    except game.UserError as error:
        assert str(error).startswith("'x.json': ")
    else:
        genome = loaded.champion.genome if is_checkpoint else loaded
        assert np.isfinite(genome.network.weights).all()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--set", "focus=.5", "learning_rate=1."], {"focus": 0.5, "learning_rate": 1.0}),
        (
            ["--set", "focus=0", "updates=2", "clusters=3"],
            {"focus": 0, "updates": 2, "clusters": 3},
        ),
        (["--max-frames", "05000", "--seed", 2**63 - 1], {"seed": 2**63 - 1}),
        (["--eval-seeds", 4, 5, "--pg-seed", 0], {"eval_seeds": (4, 5), "pg_seed": 0}),
        (["--set", "eval_seeds=[4, 5]", "course=fair"], {"eval_seeds": (4, 5), "course": "fair"}),
        (["--set", "eval_seeds=9", "pg_seed=null"], {"eval_seeds": (9,)}),
        (["--seed", 1, "--set", "seed=2", "focus=1", "--seed", 3], {"seed": 3, "focus": 1}),
        (["--set", "updates=9", "--recipe", "article"], ARTICLE_RECIPE | {"updates": 9}),
        (["--recipe", "neat"], nb.RECIPES["neat"]),
    ],
)
def test_settings_are_parsed_by_type(run_main, mock_training, arguments, expected):
    run_main(nb, *arguments)
    assert mock_training == [Config(**expected)]


def test_setting_unused_by_episode_type_prints_warning(capsys):
    nb.check_explicit_settings({"discount": "0.5", "focus": "0"}, Config())
    (warning,) = capsys.readouterr().err.splitlines()
    assert "discount has no effect" in warning
    nb.check_explicit_settings({"level_count": "64"}, Config(**ARTICLE_RECIPE, eval_seeds=(0,)))
    assert "level_count has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make_config", "expected_message"),
    [
        (lambda: replace(SMALL_CONFIG, eval_seeds=(1_000_000,)), "to 999,999"),
        (lambda: Config(population=1), "population must be"),
        (lambda: Config(eval_seeds=None), "eval_seeds must be"),
    ],
)
def test_config_validates_on_construction(make_config, expected_message):
    with pytest.raises(game.UserError, match=expected_message):
        make_config()


def test_oversized_hall_of_fame_keeps_its_length():
    hall_of_fame = [
        nb.Individual(make_genome({}, (BIAS, OUTPUT, weight)), weight) for weight in range(8, 0, -1)
    ]
    assert nb.update_hall_of_fame(hall_of_fame, [make_species(make_genome({}))]) == hall_of_fame


def test_checkpoint_loads_with_missing_and_unknown_settings(capsys):
    checkpoint = read_checkpoint_data(1)
    del checkpoint["config"]["focus"]
    checkpoint["config"]["removed_setting"] = 3
    config = nb.parse_run(checkpoint).config
    assert (config.focus, config.episodes, config.population) == (Config.focus, "drills", 3)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "removed_setting" in warning


def test_spreadsheet_formula_in_checkpoint_history_is_rejected():
    checkpoint = read_checkpoint_data(2)
    checkpoint["history"][0]["cluster_sizes"] = "=1+1"
    with pytest.raises(game.UserError, match="cluster_sizes is '=1\\+1'"):
        nb.parse_run(checkpoint)


def test_control_character_in_setting_name_is_escaped(get_error_message, capsys):
    checkpoint = read_checkpoint_data(2)
    checkpoint["config"]["a\x1b[2J"] = 1
    nb.parse_run(checkpoint)
    warning = capsys.readouterr().err
    error = get_error_message(nb, "--set", "a\x1b[2J=1")
    for message in (warning, error):
        assert "a\\x1b[2J" in message
        assert "\x1b" not in message


def test_2000_node_chain_loads_evaluates_and_draws_but_is_rejected_for_training(
    run_main, get_error_message
):
    article = nb.load_genome(ARTICLE_FILE)
    chain_nodes = range(200, 2190)
    genes = dict(article.genes)
    for innovation, gene in article.genes.items():
        if gene.dst == OUTPUT:
            genes[innovation] = gene._replace(dst=chain_nodes[0])
    for src, dst in itertools.pairwise([*chain_nodes, OUTPUT]):
        genes[src] = Gene(src, dst, 1.0)
    chain = replace(article, hidden=article.hidden | dict.fromkeys(chain_nodes, "add"), genes=genes)
    nb.save_genome(chain, "chain.json")
    network = nb.load_genome("chain.json").network
    assert game.evaluate(nb.policy, network, seeds=[1_000_000]) == [(1_000_000, 1, 109)]
    run_main(nb, "draw", "--genome", "chain.json", "--output", "chain.svg")
    assert Path("chain.svg").read_text().count(" add</text>") == len(chain_nodes)
    assert "max_hidden must be" in get_error_message(nb, "--genome", "chain.json")
    message = get_error_message(nb, "evaluate", "--genome", "chain.json")
    assert "level count times --max-frames" in message


def execute_formula(genome, functions, observation):
    """Execute `str(genome)` as Python, and return the logit that it assigns to `flap`."""
    namespace = functions | {spec.name: spec.measure(observation) for spec in nb.OBSERVATIONS}
    exec(str(genome), namespace)
    return namespace["flap"]


@given(populations)
def test_genome_formula_matches_network_logit(population):
    genome = population[0]
    observation = sample_observations(1)
    network = build_padded_network(genome)
    logit = activate_network(network, nb.compute_inputs(network, observation))[0]
    functions = REFERENCE_ACTIVATIONS | {"multiply": lambda *terms: math.prod(terms)}
    formula_logit = execute_formula(
        genome, nb.ACTIVATIONS | functions, game.index_tree(observation, 0)
    )
    assert formula_logit == pytest.approx(float(logit), rel=1e-3, abs=1e-4)


@given(st.floats(-1e30, 1e30))
def test_genome_formula_preserves_float32_weight(weight):
    genome = make_genome({}, (BIAS, OUTPUT, weight))
    logit = execute_formula(genome, {}, game.Observation(*[0] * 7))
    assert np.float32(logit) == np.float32(weight)


def test_shipped_genome_formula_scores_same_as_network():
    genome = nb.load_genome("shipped")

    def compute_formula_logit(_, observation):
        return execute_formula(genome, {"tanh": jnp.tanh, "sin": jnp.sin}, observation)

    formula_summary = game.summarise(
        game.evaluate(compute_formula_logit, seeds=game.EXTENDED_TEST_SEEDS)
    )
    network_summary = game.summarise(
        game.evaluate(nb.policy, genome.network, seeds=game.EXTENDED_TEST_SEEDS)
    )
    assert formula_summary["mean"] == pytest.approx(network_summary["mean"], abs=0.5)


def test_repr_is_formula_for_genome_and_one_line_for_run(runs):
    genome = runs[-1].champion.genome
    assert repr(genome) == nb.format_genome(genome)
    assert len(repr(runs[-1])) < 100


@given(populations)
def test_gene_lines_overlap_no_unconnected_node_and_share_no_start(population):
    genome = nb.prune_genome(population[0])
    svg = game.render_diagram_svg(nb.build_diagram(genome))
    texts = ElementTree.fromstring(svg).findall("{*}text")[:-1]  # the last is the legend
    centers = {text.text: (float(text.get("x")), float(text.get("y"))) for text in texts}
    starts = set()
    for path in find_gene_paths(svg).values():
        endpoints = re.search(": (.*) to (.*),", path.findtext("{*}title")).groups()
        points = np.vstack(sample_path_points(path))
        starts.add(tuple(points[0]))
        for label in centers.keys() - set(endpoints):
            is_inside_node = (abs(points - centers[label]) < (60, 16)).all(axis=1)
            assert not is_inside_node.any()
    assert len(starts) == len(genome.genes)


@given(populations)
def test_diagram_labels_every_node_and_gene_and_is_ordered_left_to_right(population):
    genome = population[0]
    svg = game.render_diagram_svg(nb.build_diagram(genome))
    texts = {element.text for element in ElementTree.fromstring(svg).findall("{*}text")}
    assert {"gap", "flap", *(f"h{node} {name}" for node, name in genome.hidden.items())} <= texts
    paths = find_gene_paths(svg)
    assert paths.keys() == genome.genes.keys()
    for innovation, gene in genome.genes.items():
        path = paths[innovation]
        assert np.float32(path.findtext("{*}title").split()[-1]) == np.float32(gene.weight)
        assert (path.get("stroke-dasharray") == "none") == gene.enabled
        line, curve = sample_path_points(path)
        assert line[0, 0] < curve[-1, 0] or not gene.enabled


def test_markup_in_label_stays_text_in_svg():
    label = "<b>&"
    diagram = game.Diagram([[label], ["x"]], [game.Connection(label, "x", 1, tooltip=label)], None)
    root = ElementTree.fromstring(game.render_diagram_svg(diagram))
    assert [element.text for element in root.iter()].count(label) == 2


@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (0, "54 pipes, died on frame 4085: hit pipe 54, a gap of 161 px; perfect play passes it"),
        (
            10,
            "0 pipes, died on frame 86: hit pipe 1, a gap of 138 px; perfect play gets no further",
        ),
    ],
)
def test_replay_prints_cause_of_death(run_main, monkeypatch, seed, expected):
    mock_key_presses(monkeypatch, {1: pygame.K_s, 2: pygame.K_ESCAPE})
    assert (
        run_main(nb, "replay", "--genome", ARTICLE_FILE, "--seed", seed)
        == f"{ARTICLE_FILE}: {expected}\n"
    )


def test_replay_distinguishes_out_of_bounds_from_pipe_collision(capsys):
    game.replay({"never": lambda _: False, "always": lambda _: True}, gif="x.gif")
    never, always = capsys.readouterr().out.splitlines()
    assert "frame 24: out of bounds before pipe 1" in never
    assert "frame 38: out of bounds" in always


def test_replay_can_be_paused_and_stepped(monkeypatch):
    text_calls = record_calls(monkeypatch, game, "draw_text")
    mock_key_presses(
        monkeypatch, {2: pygame.K_p, 4: pygame.K_RIGHT, 6: pygame.K_p, 8: pygame.K_ESCAPE}
    )
    game.replay({"never": lambda _: False})
    frames = re.findall(r"frame (\d+)", " ".join(call.args[1] for call in text_calls))
    assert list(map(int, frames)) == [0, 1, 2, 2, 2, 3, 3, 4, 5]


@pytest.mark.parametrize(
    ("collision", "expected"), [("box", "died on frame 109"), ("mask", "alive at frame 120")]
)
def test_corner_overlap_collides_with_boxes_but_not_masks(run_main, collision, expected):
    flags = ["--genome", ARTICLE_FILE, "--seed", 1_000_000, "--max-frames", 120]
    assert expected in run_main(nb, "replay", *flags, "--collision", collision, "--gif", "x.gif")


def test_evaluate_counts_unavoidable_and_avoidable_deaths(run_main):
    # The champion dies on 92 levels, 7 of them at an impassable first pipe.
    assert (
        run_main(nb, "evaluate", "--genome", ARTICLE_FILE).splitlines()[-1]
        == "Deaths: 7 unavoidable and 85 avoidable, at gaps of 145 to 169 px (median 156)"
    )


def test_death_in_impassable_gap_is_unavoidable_with_low_max_frames(run_main):
    flags = ["--genome", ARTICLE_FILE, "--seed-start", 10, "--seed-stop", 10, "--max-frames", 90]
    assert run_main(nb, "evaluate", *flags).endswith("Deaths: 1 unavoidable and 0 avoidable\n")


def test_shipped_champion_matches_readme_score_in_both_engines():
    champion = nb.load_genome("shipped")
    results = game.evaluate(nb.policy, champion.network, seeds=game.EXTENDED_TEST_SEEDS)
    score_text = "**{mean:.1f}** and survives {survival:.0%}".format_map(game.summarise(results))
    remove_node_ids = partial(re.sub, r"\bh\d+", "h")  # an extra input shifts the node IDs
    assert score_text in README
    assert remove_node_ids(str(champion)) in remove_node_ids(README)
    controller = game.autopilot(nb.policy, champion.network)
    assert all(
        run_reference_episode(ARTICLE, result.seed, controller) == result[1:]
        for result in results[:5]
    )


def compute_readme_logit(data, inputs):
    activations = {node["id"]: node["activation"] or "add" for node in data["nodes"]}
    connections = [gene for gene in data["connections"] if gene["enabled"]]
    values = {5: 1}  # the bias
    for i, value in enumerate(inputs):
        values[i] = (value - data["input_offset"][i]) * data["input_scale"][i]

    def evaluate_node(node):
        if node not in values:
            terms = [
                gene["weight"] * evaluate_node(gene["src"])
                for gene in connections
                if gene["dst"] == node
            ]
            if activations[node] == "multiply":
                values[node] = math.prod(terms)
            else:
                values[node] = REFERENCE_ACTIVATIONS[activations[node]](sum(terms))
        return values[node]

    return evaluate_node(6)


def run_independent_episode(data, gaps, max_frames):
    """Return the death frame, from an implementation that uses no project code."""
    y = 350
    displacements = [1.5, 6, 13.5]
    pipe_index = 0
    left = 700
    for frame in range(1, max_frames + 1):
        displacement = displacements.pop(0) if displacements else 16
        y += displacement
        if left + 104 < 230:
            pipe_index += 1
            left += 375
        top, gap = gaps[pipe_index]
        next_top, next_gap = gaps[pipe_index + 1]
        height = (top + gap / 2 - y) / 800
        next_height = (next_top + next_gap / 2 - y) / 800
        inputs = [height, displacement / 16, gap / 800, next_height, (left - 230) / 600]
        if compute_readme_logit(data, inputs) > 0:
            displacements = [-11, -17, -20, -20, -17, -11, 0, 12]
        left -= 5
        is_beside_pipe = left < 230 + 68 and left + 104 > 230
        is_inside_gap = top <= y and y + 48 <= top + gap
        if (is_beside_pipe and not is_inside_gap) or y < -50 or y >= 692:
            return frame
    return None


def test_file_format_in_readme_reproduces_shipped_champion_episodes():
    data = read_json(ROOT / "assets" / "champion.json")
    results = game.evaluate(
        nb.policy, nb.load_genome("shipped").network, seeds=range(12), frames=900
    )
    levels = [list(itertools.islice(ARTICLE.generate_level(seed), 14)) for seed in range(12)]
    death_frames = [run_independent_episode(data, gaps, 900) for gaps in levels]
    assert death_frames == [result.death_frame for result in results]
    assert None in death_frames
    assert any(death_frames)


README_EXAMPLES = re.findall(r"```python\n(.*?)```", README, re.S)


def test_readme_example_of_one_bird_prints_documented_output(capsys):
    exec(README_EXAMPLES[0], {})
    assert [capsys.readouterr().out] == re.findall(r"# prints (.*\n)", README_EXAMPLES[0])


def test_readme_algorithm_on_environment_is_short_and_scores_above_20(capsys):
    example = README_EXAMPLES[1]
    assert len(example.splitlines()) <= 25
    exec(example, {})
    assert float(capsys.readouterr().out) > 20


def test_readme_library_example_prints_documented_output(run_main, capsys):
    run_main(ga, "--generations", 1)
    example = README_EXAMPLES[-1]
    namespace = {}
    exec(example, namespace)
    expected_lines = re.findall(r"# prints (\S+)", example)
    output_lines = capsys.readouterr().out.splitlines()
    assert output_lines[:1] == expected_lines
    assert [line.split(":")[0] for line in output_lines[1:]] == ["GA", "NEAT"]
    assert nb.load_genome("bird.json").genes == namespace["run"].champion.genome.genes
    assert namespace["run"].champion.score > 35
    assert len(namespace["run"].history) < 50
