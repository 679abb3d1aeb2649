"""A minimal baseline: a genetic algorithm (GA) over the weights of a fixed-topology network.

    python ga_baseline.py                      train, then evaluate on the test set
    python ga_baseline.py --world gravity      use the world of the GA article (see README)
    python ga_baseline.py --replay FILE        replay a saved champion

It uses no gradients. Starting from random networks, each *generation* evaluates the population,
keeps the best networks, and replaces the rest with mutated copies of the best. Read this after
sections 1 to 6 of game.py and before neatbird.py, which extends every step of the same loop.

    1. The network    2. Selection and mutation    3. The evolution loop    4. Files and commands
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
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
    game.compare_engines(course)  # detects a rule that was edited in only one engine
    rng = np.random.default_rng(seed)
    run_on_course = partial(run_genome, course)  # takes the weights and the levels
    run_population = game.PopulationFunction(run_on_course, POPULATION_SIZE, CHUNK_SIZE)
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
        trainer = data.get("trainer")
        game.require_condition(
            trainer == "ga",
            f"not a GA champion: trainer must be 'ga', not {trainer!r:.40}; "
            "replay NEAT genomes with neatbird.py",
        )
        version = data["version"]
        game.require_condition(version == 1, f"version must be 1, not {version!r:.40}")
        selected_course = game.find_course(course or str(data["course"]))
        values = game.require_list(data["weights"], "weights")
        weights = [game.parse_number(value, float, "each weight") for value in values]
        message = f"expected {WEIGHT_COUNT} weights, not {len(weights)}"
        game.require_condition(len(weights) == WEIGHT_COUNT, message)
        return Champion(Policy(selected_course), np.array(weights, np.float32), selected_course)

    return game.read_json(game.parse_path(path), parse_champion)


def make_history_row(generation: Generation) -> dict[str, Any]:
    return {
        "generation": generation.number,
        "best_score": generation.scores.max(),
        "mean_score": generation.scores.mean(),
        "champion_score": generation.champion_score,
    }


def make_panel(weights: Array, forward_pass: Callable, title: str, height: int) -> game.Panel:
    """Return a live diagram of the network `weights`, without its biases. `forward_pass` is
    `compute_node_values` for one world, compiled once for all generations."""
    input_names = ["y", "speed", "gap top", "gap bottom", "distance"]
    hidden_names = [f"h{index} tanh" for index in range(HIDDEN_COUNT)]
    node_layers = dict.fromkeys(input_names, 0) | dict.fromkeys(hidden_names, 1) | {"flap": 2}
    layers = jax.device_get(unflatten_weights(weights))
    connections = []
    for row, name in enumerate(hidden_names):
        for column, input_name in enumerate(input_names):
            weight = layers.hidden_weights[row, column]
            connections.append(game.Connection(input_name, name, weight))
        connections.append(game.Connection(name, "flap", layers.output_weights[0, row]))
    diagram = game.Diagram(node_layers, {name: name for name in node_layers}, connections)

    def compute_values(observation: game.Observation) -> dict[str, float]:
        inputs, hidden, output = jax.device_get(forward_pass(weights, observation))
        values = np.concatenate([np.array(inputs), hidden, output])
        return dict(zip(node_layers, values.tolist(), strict=True))

    return game.make_network_panel(diagram, compute_values, title, height)


def make_scene(
    forward_pass: Callable, factory: game.SceneFactory, generation: Generation
) -> game.Scene:
    genomes = np.vstack([generation.champion, generation.population])
    group_sizes = {"champion": 1, "population": len(generation.population)}
    title = f"generation {generation.number}"
    panel = make_panel(generation.champion, forward_pass, "champion", factory.course.world.height)
    return factory.make_scene(genomes, group_sizes, title, panel)


def run_training(
    course: game.Course,
    generation_count: int,
    seed: int,
    output_directory: Path | None,
    window: game.Window,
) -> None:
    generations = itertools.islice(evolve_population(course, seed), generation_count)
    policy = Policy(course)
    forward_pass = game.compile_function(partial(compute_node_values, course.world))
    make_run_scene = partial(make_scene, forward_pass)
    history = []
    run_files = ["best_genome.json", "history.csv"]
    with game.open_run_directory(output_directory, "ga", run_files) as directory:
        champion_path = directory / "best_genome.json"
        for generation in window.show_generations(generations, course, policy, make_run_scene):
            history.append(make_history_row(generation))
            save_champion(champion_path, generation, course)
            game.save_history(directory, history)
            print(game.format_log_line(history[-1]), flush=True)
        game.evaluate_on_test_set(policy, generation.champion, course, directory)
    print("\nNext:", game.format_command_line("--replay", champion_path))


def run_replay_command(arguments: game.ParsedArguments, course: game.Course) -> None:
    has_training_flags = arguments.generations or arguments.out or arguments.watch
    message = "--generations, --out and --watch are for training, and cannot be used with --replay"
    game.require_condition(not has_training_flags, message)
    if arguments.world or arguments.course:
        champion = load_champion(arguments.replay, course)
    else:
        champion = load_champion(arguments.replay)
    controllers = {str(arguments.replay): game.autopilot(champion.policy, champion.weights)}
    game.replay(controllers, champion.course, arguments.seed, gif=arguments.gif)


@game.wrap_command()  # prints a UserError as one line
def main() -> None:
    parser = game.Parser(description="Train a 5-8-1 Flappy Bird policy with a genetic algorithm.")
    add_integer = parser.add_integer_argument
    generations_help = f"the number of generations (default: {GENERATION_COUNT})"
    add_integer("--generations", None, 1, game.MAX_GENERATIONS, generations_help)
    add_integer("--seed", 0, 0, game.MAX_SEED, "the training seed; with --replay, the level seed")
    parser.add_path_argument("--out", "DIR", "the run directory (default: a new one in runs/)")
    parser.add_argument("--watch", action="store_true", help="show each generation in a window")
    parser.add_path_argument("--replay", "FILE", "show a saved champion instead of training")
    parser.add_path_argument("--gif", "OUT", "with --replay: write a GIF, without a window")
    arguments, course = parser.parse_with_course()
    if arguments.replay:
        run_replay_command(arguments, course)
    else:
        game.require_condition(not arguments.gif, f"--gif {arguments.gif} requires --replay")
        generation_count = arguments.generations or GENERATION_COUNT
        with game.Window(enabled=arguments.watch) as window:
            run_training(course, generation_count, arguments.seed, arguments.out, window)


if __name__ == "__main__":
    main()
