"""neat-python on the same game, for the benchmark: `python .ci/peer.py SEED GENERATIONS`.

Like NEATBird, it uses every core, imports only what it needs, and selects a champion among each
generation's best. It prints its finish time and the champion's results on the level seeds in stdin.
"""

import ast
import itertools
import json
import math
import multiprocessing
import random
import sys
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

CI_DIRECTORY = Path(__file__).resolve().parent
TRAINING_LEVEL_COUNT = 8
TRAINING_FRAMES = 3000
EVALUATION_FRAMES = 5000
# Evaluating each generation's best on 512 levels, as NEATBird does, would take longer than the
# training. The champion is therefore selected in rounds of (level count, networks kept).
SELECTION_ROUNDS = ((12, 6), (64, 1))
# Displacements in pixels, indexed by the frames since the reset and since the last flap.
INITIAL_DISPLACEMENTS: list[float] = [0, 1.5, 6, 13.5, *[16] * 6]
JUMP_DISPLACEMENTS: list[float] = [0, -11, -17, -20, -20, -17, -11, 0, 12, 16]

type Activate = Callable[[Sequence[float]], Sequence[float]]
type EpisodeResult = tuple[int, int | None]  # (score, death frame)


def load_gap_generator() -> Callable[[random.Random], Any]:
    """Extract the `article` course's generator from game.py, whose imports take about 1 s."""
    constants = ("TOP_MARGIN", "GAP_BAND_HEIGHT", "MIN_GAP", "MAX_GAP", "BASE_GAP", "GAP_WIDENING")
    functions = ("def sample_gap_top", "def compute_minimum_gap", "def generate_alternating_gaps")
    module = ast.parse((CI_DIRECTORY.parent / "game.py").read_text("utf-8"))
    scope: dict[str, Any] = {"random": random, "math": math, "itertools": itertools, "Gaps": Any}
    for statement in module.body:
        source = ast.unparse(statement)
        if source.startswith(constants + functions):
            exec(source, scope)
    return scope["generate_alternating_gaps"]


generate_alternating_gaps = load_gap_generator()


@lru_cache(maxsize=2048)
def generate_level(seed: int) -> list[tuple[int, int]]:
    return list(itertools.islice(generate_alternating_gaps(random.Random(seed)), 68))


def run_episode(activate: Activate, seed: int, max_frames: int) -> EpisodeResult:
    """Simulate level `seed` inline, as game.Game's overhead would bias the timing in our favor."""
    gaps = generate_level(seed)
    displacements = INITIAL_DISPLACEMENTS
    y = 350.0
    t = 0
    score = 0
    pipe_index = 0
    left = 700
    for frame in range(1, max_frames + 1):
        if t < 9:  # from t = 9, the bird is at terminal velocity
            t += 1
        displacement = displacements[t]
        y += displacement
        if left < 126:  # the pipe is behind the bird
            pipe_index += 1
            left += 375
        top, gap = gaps[pipe_index]
        next_top, next_gap = gaps[pipe_index + 1]
        height = (top + gap / 2 - y) / 800
        next_height = (next_top + next_gap / 2 - y) / 800
        inputs = (height, displacement / 16, gap / 800, next_height, (left - 230) / 600)
        if activate(inputs)[0] > 0:
            t = 0
            displacements = JUMP_DISPLACEMENTS
        left -= 5
        if 126 < left < 298 and not top <= y <= top + gap - 48:
            return score, frame
        if left == 225:
            score += 1
        if not -50 <= y < 692:
            return score, frame
    return score, None


def run_episodes(network: Any, seeds: Sequence[int], max_frames: int) -> list[EpisodeResult]:
    return [run_episode(network.activate, seed, max_frames) for seed in seeds]


def compute_fitness(network: Any, seeds: Sequence[int], max_frames: int) -> float:
    total_return = 0.0
    for score, death_frame in run_episodes(network, seeds, max_frames):
        episode_length = death_frame or max_frames
        total_return += 0.1 * episode_length + 5 * score
    return total_return / len(seeds)


def main(seed: int, generation_count: int) -> None:
    import neat

    classes = neat.DefaultGenome, neat.DefaultReproduction, neat.DefaultSpeciesSet
    config = neat.Config(*classes, neat.DefaultStagnation, str(CI_DIRECTORY / "neat_python.ini"))
    random.seed(seed)
    best_networks = []
    pool = multiprocessing.Pool()

    def evaluate_networks(networks: list[Any], level_count: int, max_frames: int) -> list[float]:
        seeds = random.sample(range(1_000_000), level_count)
        return pool.map(partial(compute_fitness, seeds=seeds, max_frames=max_frames), networks)

    def evaluate_genomes(genomes: list[tuple[int, Any]], _: Any) -> None:
        networks = [neat.nn.FeedForwardNetwork.create(genome, config) for _, genome in genomes]
        fitnesses = evaluate_networks(networks, TRAINING_LEVEL_COUNT, TRAINING_FRAMES)
        for (_, genome), fitness in zip(genomes, fitnesses, strict=True):
            genome.fitness = fitness
        best_networks.append(networks[fitnesses.index(max(fitnesses))])

    with pool:
        neat.Population(config).run(evaluate_genomes, generation_count)
        for level_count, kept_count in SELECTION_ROUNDS:
            fitnesses = evaluate_networks(best_networks, level_count, EVALUATION_FRAMES)
            order = sorted(range(len(best_networks)), key=lambda i: -fitnesses[i])
            best_networks = [best_networks[i] for i in order[:kept_count]]
    finish_time = time.time()
    results = run_episodes(best_networks[0], json.load(sys.stdin), EVALUATION_FRAMES)
    print(json.dumps({"finish_time": finish_time, "results": results}))


if __name__ == "__main__":
    main(seed=int(sys.argv[1]), generation_count=int(sys.argv[2]))
