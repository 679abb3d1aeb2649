"""A minimal baseline: a genetic algorithm (GA) over the weights of a fixed-topology network.

    python ga_baseline.py                      train, then evaluate on the test set
    python ga_baseline.py --world gravity      use the world of the GA article (see README)
    python ga_baseline.py --replay FILE        replay a saved champion

It uses no gradients. Starting from random networks, each *generation* evaluates the population,
keeps the best networks, and replaces the rest with mutated copies of the best. Read this after
sections 1 to 6 of game.py and before neatbird.py, which extends every step of the same loop.

    1. The network    2. Selection and mutation    3. The evolution loop    4. Files and commands
"""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import game
from game import Array, Numeric

POPULATION_SIZE = 150
ELITE_COUNT = 10  # *elites*, the best networks, are copied unchanged, so mutation cannot lose them
PARENT_COUNT = 30  # every other network is a mutated copy of one of the best PARENT_COUNT
MUTATION_PROBABILITY = 0.15  # per weight
MUTATION_SIGMA = 0.5  # the standard deviation of a perturbation

GENERATION_COUNT = 200
LEVEL_COUNT = 32  # resampled every generation, as the population would overfit to fixed levels
MAX_EPISODE_FRAMES = 2_000  # without a limit, a perfect policy's episode would never end
VALIDATION_LEVEL_COUNT = 512  # for selecting the champion; enough to make the sampling error small
CHUNK_SIZE = 2  # networks per vmap on a CPU; a chunk runs until its longest episode ends

# ── 1. The network ────────────────────────────────────────────────────────────────────────────────
#
# The network has 5 inputs, 8 hidden units and 1 output. A *unit* computes weights @ inputs + bias,
# and a hidden one then applies tanh, which maps that into -1 to 1. A *genome* is all 57 weights and
# biases as one flat vector, so that selection and mutation are independent of the structure.

INPUT_COUNT = 5
HIDDEN_COUNT = 8
# Each unit has one weight per input, and a bias.
WEIGHT_COUNT = (INPUT_COUNT + 1) * HIDDEN_COUNT + (HIDDEN_COUNT + 1)


class Layers(NamedTuple):
    hidden_weights: Array  # [8, 5]: one row per unit
    hidden_biases: Array  # [8]
    output_weights: Array  # [1, 8]
    output_bias: Array  # [1]


def unflatten_weights(weights: Array) -> Layers:
    """Split the genome `weights`, [57], into its layers."""
    offsets = np.cumsum([INPUT_COUNT * HIDDEN_COUNT, HIDDEN_COUNT, HIDDEN_COUNT])  # 40, 48 and 56
    hidden_weights, hidden_biases, output_weights, output_bias = jnp.split(weights, offsets)
    hidden_weights = hidden_weights.reshape(INPUT_COUNT, HIDDEN_COUNT).T  # files store [5, 8]
    output_weights = output_weights.reshape(1, HIDDEN_COUNT)
    return Layers(hidden_weights, hidden_biases, output_weights, output_bias)


def apply_dense_layer(weights: Array, biases: Array, inputs: Iterable[Numeric]) -> Array:
    """Return `weights @ inputs + biases`, [units]. For a matrix this small, a loop compiles to
    faster code than `@`."""
    total = biases
    for column, value in enumerate(inputs):
        total = total + weights[:, column] * value
    return total


@dataclass(frozen=True)
class Policy:
    """`Policy(course)` is a function from weights and one observation to the logit."""

    course: game.Course

    def __call__(self, weights: Array, observation: game.Observation) -> Array:
        _, _, output = compute_node_values(self.course.world, weights, observation)
        # The GA article flaps if sigmoid(output) > 0.5, which is the same test as output > 0.
        return output[0]


def compute_node_values(
    world: game.World, weights: Array, observation: game.Observation
) -> tuple[list[Numeric], Array, Array]:
    """The *forward pass*: return the inputs [5], the hidden units [8] and the output [1]."""
    inputs = [  # the GA article's five
        observation.y / world.height,
        observation.speed / 20,
        observation.top / world.height,
        (observation.top + observation.gap) / world.height,
        observation.distance / world.width,
    ]
    layers = unflatten_weights(weights)
    hidden = jnp.tanh(apply_dense_layer(layers.hidden_weights, layers.hidden_biases, inputs))
    output = apply_dense_layer(layers.output_weights, layers.output_bias, hidden)
    return inputs, hidden, output


# ── 2. Selection and mutation ─────────────────────────────────────────────────────────────────────


class Results(NamedTuple):
    frame: Array  # the length of each episode: [levels], or [genomes, levels] for a population
    score: Array  # its pipes


def run_genome(course: game.Course, weights: Array, levels: game.Level) -> Results:
    final_states = game.run_episodes(Policy(course), weights, levels)
    return Results(final_states.frame, final_states.score)


def compute_fitness(results: Results) -> Array:
    """Return each genome's *fitness*, the quantity that selection maximizes, averaged over levels.
    The `frame` term ranks genomes that pass no pipe. The formula is the GA article's."""
    per_level = 0.1 * results.frame + 10 * results.score
    return per_level.mean(axis=-1)


def mutate(population: Array, rng: np.random.Generator) -> Array:
    """Perturb a few weights per genome. Perturbing all would destroy the parent's behavior."""
    mutation_mask = rng.random(population.shape) < MUTATION_PROBABILITY
    perturbations = rng.normal(0, MUTATION_SIGMA, population.shape)
    return np.where(mutation_mask, population + perturbations, population)


def reproduce(population: Array, fitnesses: Array, rng: np.random.Generator) -> Array:
    """Return the next `population`, [genomes, 57]: the elites, then mutated copies of parents.
    Taking parents only from the best is *truncation selection*."""
    ranked = population[np.argsort(-fitnesses, kind="stable")]  # by descending fitness
    elites = ranked[:ELITE_COUNT]
    parents = rng.choice(ranked[:PARENT_COUNT], size=len(population) - len(elites))
    return np.concatenate([elites, mutate(parents, rng)])


# ── 3. The evolution loop ─────────────────────────────────────────────────────────────────────────


class Generation(NamedTuple):
    number: int  # from 1
    population: Array  # [genomes, 57]
    scores: Array  # each genome's mean pipes on this generation's training levels
    champion: Array  # the best genome so far on the validation levels, a fixed separate sample
    champion_score: float  # its mean pipes on those levels


def evolve_population(course: game.Course, seed: int) -> Iterator[Generation]:
    """Yield an infinite sequence of generations."""
    rng = np.random.default_rng(seed)
    run_on_course = partial(run_genome, course)  # takes the weights and the levels
    run_population = game.compile_for_population(run_on_course, POPULATION_SIZE, CHUNK_SIZE)
    run_validation = game.compile_function(run_on_course)

    validation_seeds = game.sample_training_seeds(rng, VALIDATION_LEVEL_COUNT)
    validation_levels = game.make_levels(course, validation_seeds, game.TEST_FRAMES)

    population: Array = rng.normal(size=(POPULATION_SIZE, WEIGHT_COUNT))
    champion_fitness = -np.inf
    for generation_number in itertools.count(1):
        training_seeds = game.sample_training_seeds(rng, LEVEL_COUNT)
        levels = game.make_levels(course, training_seeds, MAX_EPISODE_FRAMES)
        results = run_population(population, levels)
        fitnesses = compute_fitness(results)  # [genomes, levels] -> [genomes]

        # The highest fitness may be due to sampling error, so the champion is chosen by validation.
        best_genome = population[fitnesses.argmax()]
        validation = jax.device_get(run_validation(best_genome, validation_levels))
        validation_fitness = float(compute_fitness(validation))
        if validation_fitness > champion_fitness:
            champion = best_genome
            champion_fitness = validation_fitness
            champion_score = float(validation.score.mean())

        scores = results.score.mean(axis=1)
        yield Generation(generation_number, population, scores, champion, champion_score)
        population = reproduce(population, fitnesses, rng)


# ── 4. Files and commands ─────────────────────────────────────────────────────────────────────────


class Champion(NamedTuple):
    policy: game.Policy
    weights: Array
    course: game.Course


def save_champion(path: Path, generation: Generation, course: game.Course) -> None:
    data = {
        "version": 1,
        "trainer": "ga",
        "course": course.name,
        "score": generation.champion_score,
        "weights": generation.champion.tolist(),
    }
    game.write_file(path, json.dumps(data, indent=1))


def load_champion(path: Path | str, course: game.Course | None = None) -> Champion:
    """Load the champion in `path`, to run on `course` (default: its training course)."""

    def parse_champion(data: Any) -> Champion:
        game.parse_choice(data.get("trainer"), ["ga"], "a GA champion's trainer")
        game.parse_choice(data["version"], [1], "version")
        selected_course = game.find_course(course or str(data["course"]))
        values = game.parse_list(data["weights"], "weights", WEIGHT_COUNT)
        weights = [game.parse_number(value, float, "each weight") for value in values]
        return Champion(Policy(selected_course), np.array(weights, np.float32), selected_course)

    return game.read_json(game.parse_path(path), parse_champion)


LOG_TEMPLATE = (
    "gen {generation:3}  best {best_score:4.1f}  mean {mean_score:4.1f}  "
    "champion {champion_score:4.1f}"
)


compiled_forward_pass = jax.jit(compute_node_values, static_argnames="world")


def build_diagram(world: game.World, weights: Array) -> game.Diagram:
    """The diagram omits the biases."""
    input_names = ["y", "speed", "gap top", "gap bottom", "distance"]
    hidden_names = [f"h{index} tanh" for index in range(HIDDEN_COUNT)]
    layers = unflatten_weights(weights)
    connections = []
    for (row, column), weight in np.ndenumerate(layers.hidden_weights):
        connections.append(game.Connection(input_names[column], hidden_names[row], weight))
    for (_, column), weight in np.ndenumerate(layers.output_weights):
        connections.append(game.Connection(hidden_names[column], "flap", weight))

    def compute_values(observation: game.Observation) -> dict[str, float]:
        values = np.concatenate(compiled_forward_pass(world, weights, observation))
        return dict(zip([*input_names, *hidden_names, "flap"], values, strict=True))

    return game.Diagram([input_names, hidden_names, ["flap"]], connections, compute_values)


def make_view(world: game.World, generation: Generation) -> tuple[Any, ...]:
    """For --watch: see `game.watch_generations`."""
    genomes = np.vstack([generation.champion, generation.population])
    groups = ["champion"] + ["population"] * POPULATION_SIZE
    title = game.WATCH_TITLE.format(generation.number, generation.champion_score)
    return genomes, groups, title, build_diagram(world, generation.champion)


def run_training(course: game.Course, args: argparse.Namespace) -> None:
    policy = Policy(course)
    generations = evolve_population(course, args.seed)
    generations = itertools.islice(generations, args.generations or GENERATION_COUNT)
    if args.watch:
        game.check_display()  # before any file is written
        make_run_view = partial(make_view, course.world)
        generations = game.watch_generations(generations, course, policy, make_run_view)
    directory = args.out or game.create_run_directory("ga")
    champion_path = directory / "best_genome.json"
    history = []
    with game.lock_run_directory(directory):
        for generation in generations:
            row = {
                "generation": generation.number,
                "best_score": generation.scores.max(),
                "mean_score": generation.scores.mean(),
                "champion_score": generation.champion_score,
            }
            history.append(row)
            save_champion(champion_path, generation, course)
            game.save_history(directory, history, pipes=["champion_score", "mean_score"])
            print(LOG_TEMPLATE.format_map(row), flush=True)
        game.evaluate_on_test_set(policy, generation.champion, course, directory)
    print("\nNext:", game.format_command_line("--replay", champion_path))


def run_replay(course: game.Course, args: argparse.Namespace) -> None:
    is_course_explicit = args.world or args.course
    policy, weights, _ = load_champion(args.replay, course if is_course_explicit else None)
    game.replay({args.replay: game.autopilot(policy, weights)}, seed=args.seed, gif=args.gif)


@game.wrap_command()  # prints a UserError as one line
def main() -> None:
    parser = game.make_parser(description="Train a 5-8-1 network with a genetic algorithm.")
    add = parser.add_argument
    parse_count = partial(game.parse_integer, low=1, high=game.MAX_GENERATIONS)
    add("--generations", type=parse_count, help=f"default: {GENERATION_COUNT}")
    add("--seed", type=game.parse_integer, default=0, help="the training seed, or a replay's level")
    add("--out", type=game.parse_path, help="the run directory (default: a new one in runs/)")
    add("--watch", action="store_true", help="show each generation in a window")
    add("--replay", metavar="FILE", help="show a saved champion")
    add("--gif", help="with --replay: write a GIF, without a window")
    game.add_course_flags(parser)
    args = parser.parse_args()
    course = game.select_course(args)
    if args.replay is not None:
        if args.generations or args.out or args.watch:
            raise game.UserError("--generations, --out and --watch cannot be used with --replay")
        run_replay(course, args)
    elif args.gif is not None:
        raise game.UserError("--gif requires --replay")
    else:
        run_training(course, args)


if __name__ == "__main__":
    main()
