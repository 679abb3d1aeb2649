"""Regenerate every image in assets/ except study.svg: `python .ci/pictures.py [DIRECTORY]`.

It requires Pillow. With DIRECTORY it writes there instead of assets/. Sprites are rendered at a
higher resolution and then downsampled, for antialiasing.
"""

import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import pygame
from PIL import Image, ImageDraw

import game
import neatbird as nb
from game import format_svg_text

LINE_COLOR = "#26303f"
PARENT1_COLOR = "#ffc9de"
PARENT2_COLOR = "#b2f2bb"
MAP_SEED = 10  # a `fair` level whose first gap is 148 px
STRIP_GENERATIONS = (1, 6, 50)  # of `--recipe neat`


def create_canvas(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGBA", (width, height), LINE_COLOR + "00")
    return image, ImageDraw.Draw(image)


def draw_bird(wing_angle: int) -> Image.Image:
    """The game tints pure gray pixels (R = G = B), so only the feathers use pure grays."""
    image, draw = create_canvas(544, 384)
    for top in (95, 160):
        draw.rounded_rectangle((2, top, 150, top + 78), 38, "#d0d0d0", LINE_COLOR, 16)
    draw.ellipse((50, 2, 470, 382), LINE_COLOR)
    draw.ellipse((68, 20, 452, 364), "#ffffff")
    draw.chord((68, 20, 452, 364), 15, 140, "#fff6dc")
    draw.polygon([(400, 150), (543, 215), (400, 290)], "#ff7a2f", LINE_COLOR, 16)
    draw.line([(410, 218), (510, 216)], LINE_COLOR, 10)
    draw.ellipse((285, 60, 420, 195), "#fcfdff", LINE_COLOR, 14)
    draw.ellipse((345, 100, 398, 163), LINE_COLOR)
    draw.ellipse((372, 110, 390, 128), "#fcfdff")
    wing, draw = create_canvas(544, 384)
    draw.ellipse((70, 150, 275, 265), "#d0d0d0", LINE_COLOR, 16)
    image.alpha_composite(wing.rotate(wing_angle, center=(245, 207)))
    return image.resize((272, 192), Image.Resampling.NEAREST)  # blending would tint the grays


def draw_pipe() -> Image.Image:
    image, draw = create_canvas(416, 3200)
    shades = [
        (0, "#2f9e6e"),
        (0.1, "#8fe3b0"),
        (0.22, "#4cc38a"),
        (0.68, "#2f9e6e"),
        (0.86, "#237a58"),
    ]
    for left, top, right, bottom in ((16, 100, 399, 3300), (0, 0, 415, 150)):
        for start, color in shades:
            draw.rectangle((left + start * (right - left), top, right, bottom), color)
        draw.rectangle((left, top, right, bottom), None, LINE_COLOR, 12)
    for x in range(58, 400, 100):
        draw.ellipse((x - 13, 62, x + 13, 88), "#1d6549")
    return image.reduce(4)


def draw_ground() -> Image.Image:
    image, draw = create_canvas(1200, 360)
    draw.rectangle((0, 0, 1200, 360), "#d9a866")
    for x in range(0, 1200, 120):
        draw.ellipse((x, 30, x + 120, 120), "#b98548")
        draw.ellipse((x, 10, x + 120, 100), "#6cc24a")
        y = 150 + x * 7 // 12 % 160
        draw.ellipse((x + 30, y, x + 70, y + 20), "#c69455")
    draw.rectangle((0, 0, 1200, 55), "#6cc24a")
    draw.rectangle((0, 0, 1200, 28), "#9be06f")
    draw.rectangle((0, 0, 1200, 10), LINE_COLOR)
    return image.reduce(4)


def draw_sky() -> Image.Image:
    image, draw = create_canvas(2400, 1460)
    rng = random.Random(4)
    for y in range(0, 1460, 146):  # solid bands, which compress well in a GIF
        blue = (96 + y // 13, 186 + y // 30, 240 + y // 140)  # lighter toward the horizon
        draw.rectangle((0, y, 2400, y + 146), blue)
    for x, y in ((60, 330), (800, 520), (330, 800), (1350, 260), (1550, 720), (2000, 450)):
        for dx, radius in ((70, 48), (150, 78), (240, 56)):
            draw.ellipse((x + dx - radius, y - 2 * radius, x + dx + radius, y), "#f4fbff")
        draw.rounded_rectangle((x, y - 56, x + 330, y + 2), 29, "#f4fbff")
    for color, height, width in (
        ("#a9d8dc", 380, 420),
        ("#8fcdb4", 230, 330),
        ("#74bd8c", 110, 120),
    ):
        for x in range(0, 2600, width):
            rise = height * rng.uniform(0.65, 1)
            draw.ellipse((x - width * 0.8, 1460 - rise, x + width * 0.8, 1460 + rise), color)
    return image.reduce(2)


class Step(NamedTuple):
    observation: game.Observation
    flapped: bool


def collect_first_pipe_trajectory(champion: nb.Genome) -> list[Step]:
    controller = game.autopilot(nb.policy, champion.network)
    episode = game.Game(game.COURSES["fair"], MAP_SEED, [controller])
    (bird,) = episode.birds
    trajectory = []
    while episode.frame < episode.world.count_frames_to_pass():
        episode.step()
        trajectory.append(Step(bird.observation, flapped=bird.t == 0))
    return trajectory


def compute_action_colors(
    champion: nb.Genome, observation: game.Observation, y: Any, distance: Any
) -> np.ndarray:
    """Return an RGB array of the action at each `y` and `distance`, at terminal velocity."""
    world = game.NEATBIRD
    grid = observation._replace(y=y.ravel(), speed=16, distance=distance.ravel())
    logits = nb.policy(champion.network, game.Observation(*np.broadcast_arrays(*grid)))
    flaps = np.reshape(logits > 0, y.shape)
    beside_pipe = world.is_beside_pipe(world.bird_x + distance - game.PIPE_SPEED)
    inside_gap = world.is_inside_gap(y * game.TENTHS, int(observation.top), int(observation.gap))
    colors = np.full((*y.shape, 3), (236, 244, 251), np.uint8)
    colors[flaps] = (255, 214, 140)
    colors[beside_pipe & ~inside_gap] = (76, 170, 125)
    return colors


def add_axes(image: Image.Image, x_ticks: dict[int, int], y_ticks: dict[int, int]) -> Image.Image:
    """Return `image` with axes. `x_ticks` and `y_ticks` map tick values to pixel coordinates."""
    left, bottom = 110, 80  # margins, in pixels
    figure = Image.new("RGB", (left + image.width, image.height + bottom), "white")
    figure.paste(image, (left, 0))
    draw = ImageDraw.Draw(figure)
    for value, x in x_ticks.items():
        draw.line([(left + x, image.height), (left + x, image.height + 8)], LINE_COLOR, 2)
        draw.text((left + x, image.height + 12), str(value), LINE_COLOR, anchor="mt", font_size=24)
    for value, y in y_ticks.items():
        draw.line([(left - 8, y), (left, y)], LINE_COLOR, 2)
        draw.text((left - 12, y), str(value), LINE_COLOR, anchor="rm", font_size=24)
    position = (left + image.width / 2, image.height + 46)
    text = "distance from the bird's left edge to the pipe (px)"
    draw.text(position, text, LINE_COLOR, anchor="mt", font_size=24)

    y_label = Image.new("RGB", (image.height, 36), "white")
    text = "height of the bird's top above the gap's center (px)"
    ImageDraw.Draw(y_label).text(
        (image.height / 2, 18), text, LINE_COLOR, anchor="mm", font_size=24
    )
    figure.paste(y_label.rotate(90, expand=True), (0, 0))
    return figure


def draw_decision_map(champion: nb.Genome) -> Image.Image:
    """Plot the action of `champion` at each position near a narrow gap, and one trajectory."""
    trajectory = collect_first_pipe_trajectory(champion)
    observation = trajectory[-1].observation
    min_y = int(observation.top) - 70  # the plot's bounds, in game pixels
    max_y = int(observation.top + observation.gap) + 70
    max_distance = 275
    zoom = 3
    heights = np.arange(min_y, max_y, dtype=np.float32)
    distances = np.arange(max_distance, -game.NEATBIRD.pipe_width, -1, dtype=np.float32)
    distance, y = np.meshgrid(distances, heights)
    colors = compute_action_colors(champion, observation, y, distance)
    image = Image.fromarray(colors.repeat(zoom, axis=0).repeat(zoom, axis=1))

    draw = ImageDraw.Draw(image)
    points = []
    for step in trajectory:
        x_offset = max_distance - float(step.observation.distance)
        y_offset = float(step.observation.y) - min_y
        points.append((zoom * x_offset, zoom * y_offset))
    draw.line(points, LINE_COLOR, 3)
    for point, step in zip(points, trajectory, strict=True):
        if step.flapped:
            draw.circle(point, 9, "#e8590c")
        else:
            draw.circle(point, 3, LINE_COLOR)
    for text, position in (
        ("action at terminal velocity:", (20, 14)),
        ("amber is flap, pale blue is no flap", (20, 48)),
        ("line: a trajectory, with its flaps in orange", (20, 82)),
        (f"green: collision with the pipe,\nfor a gap of {observation.gap} px", (zoom * 210, 14)),
    ):
        draw.text(position, text, LINE_COLOR, font_size=26)

    center = int(observation.top + observation.gap / 2)
    x_ticks = {tick: zoom * (max_distance - tick) for tick in range(-50, max_distance, 50)}
    y_ticks = {tick: zoom * (center - tick - min_y) for tick in range(-125, 126, 25)}
    return add_axes(image, x_ticks, y_ticks)


class CrossoverExample(NamedTuple):
    parent1: nb.Genome
    parent2: nb.Genome
    child: nb.Genome


def is_representative(example: CrossoverExample) -> bool:
    """Whether each parent has a gene that the other lacks, and contributes at least two of the
    matching genes, whose weights differ visibly."""
    genes1, genes2, child_genes = (genome.genes for genome in example)
    matching = genes1.keys() & genes2.keys()
    differences = [abs(genes1[number].weight - genes2[number].weight) for number in matching]
    parent1_count = sum(child_genes[number] == genes1[number] for number in matching)
    has_disjoint_genes = len(matching) < min(len(genes1), len(genes2))
    return has_disjoint_genes and min(differences) > 0.1 and 2 <= parent1_count <= len(matching) - 2


def find_crossover_example() -> CrossoverExample:
    """Return the smallest representative crossover of the default run's second generation."""
    examples = []
    crossover = nb.crossover

    def record_call(parent1: nb.Genome, parent2: nb.Genome, rng: np.random.Generator) -> nb.Genome:
        child = crossover(parent1, parent2, rng)
        examples.append(CrossoverExample(parent1, parent2, child))
        return child

    with mock.patch.object(nb, "crossover", record_call):
        list(nb.evolve(nb.Config(generations=2)))
    return min(filter(is_representative, examples), key=lambda example: len(example.child.genes))


def render_crossover_svg() -> str:
    """Tabulate each genome's weights by innovation number, colored by the parent of origin."""
    parent1, parent2, child = find_crossover_example()
    elements = []
    for y, name in {24: "innovation", 48: "from", 66: "to"}.items():
        elements.append(format_svg_text(48, y, name, size=12))
    for y, name in {104: "parent 1", 146: "parent 2", 204: "child"}.items():
        elements.append(format_svg_text(48, y, name, size=16))
    for column, innovation in enumerate(sorted(child.genes)):
        x = 134 + 66 * column
        gene = child.genes[innovation]
        elements.append(format_svg_text(x, 24, str(innovation), size=18))
        elements.append(format_svg_text(x, 48, nb.format_node_name(gene.src), size=11))
        elements.append(format_svg_text(x, 66, nb.format_node_name(gene.dst), size=11))
        if innovation in parent1.genes:
            elements += format_weight_cell(x, 104, parent1.genes[innovation], PARENT1_COLOR)
        if innovation in parent2.genes:
            elements += format_weight_cell(x, 146, parent2.genes[innovation], PARENT2_COLOR)
        color = PARENT1_COLOR if gene == parent1.genes.get(innovation) else PARENT2_COLOR
        elements += format_weight_cell(x, 204, gene, color)
    return game.format_svg(110 + 66 * len(child.genes), 230, elements)


def format_weight_cell(x: int, y: int, gene: nb.Gene, color: str) -> list[str]:
    background = game.format_svg_path(f"M {x - 15} {y} h 30", color, width=30)
    return [background, format_svg_text(x, y, f"{gene.weight:.1f}")]


def render_generation(start_game: Callable[[nb.Network], game.Game], run: nb.Run) -> Image.Image:
    """Return what --watch shows just before the champion dies, with the panel above the game."""
    population, groups, title, diagram = nb.make_view(run)
    episode = start_game(population)
    scene = game.Scene(episode, groups, title, [diagram])
    snapshots = []
    while episode.birds[0].death_frame is None and episode.frame < game.WATCH_FRAMES:
        episode.step()
        snapshots.append(game.copy_scene(scene))
    surface = game.render_scene(snapshots[max(0, len(snapshots) - 3)])
    window = Image.frombytes("RGB", surface.size, pygame.image.tobytes(surface, "RGB"))
    width, height = episode.world.width, episode.world.height
    panel = window.crop((width, 0, window.width, height))
    panel.thumbnail((width, height), Image.Resampling.LANCZOS)
    column = window.crop((0, -panel.height, width, height))
    column.paste(panel)
    return column


def draw_evolution_strip() -> Image.Image:
    config = nb.Config(**nb.RECIPES["neat"])
    start_game = game.compile_playback(game.COURSES[config.course], nb.policy)
    runs = [run for run in nb.evolve(config) if run.generation in STRIP_GENERATIONS]
    columns = [render_generation(start_game, run) for run in runs]
    spacing = columns[0].width + 20
    strip = Image.new("RGB", (spacing * len(columns) - 20, columns[0].height), "white")
    for index, column in enumerate(columns):
        strip.paste(column, (index * spacing, 0))
    return strip.quantize(255, Image.Quantize.MAXCOVERAGE)


def main(output_directory: Path) -> None:
    champion = nb.load_genome("shipped")
    images = {
        "pipe": draw_pipe(),
        "ground": draw_ground(),
        "sky": draw_sky(),
        "bird_0": draw_bird(wing_angle=-40),
        "bird_1": draw_bird(wing_angle=0),
        "bird_2": draw_bird(wing_angle=40),
        "learnt": draw_decision_map(champion),
        "evolution": draw_evolution_strip(),
    }
    for name, image in images.items():
        image.save(output_directory / f"{name}.png", optimize=True)
    diagram = nb.build_diagram(champion)
    game.write_file(output_directory / "champion.svg", game.render_diagram_svg(diagram))
    game.write_file(output_directory / "crossover.svg", render_crossover_svg())
    flags = ["--course", "fair", "--seed", str(MAP_SEED), "--max-frames", "330", "--gif"]
    sys.argv[1:] = ["replay", *flags, str(output_directory / "champion.gif")]
    nb.main()


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else game.ASSETS)
