"""Flat shapes on an RGB array, so that rendering needs no graphics library."""

import numpy as np

Colour = tuple[int, int, int]
GREY, BLUE, GOLD = (200, 205, 212), (31, 105, 190), (235, 170, 30)


def check_render_mode(render_mode: str | None) -> str | None:
    if render_mode not in (None, "rgb_array"):
        raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
    return render_mode


class Canvas:
    """Pixel coordinates, with `x` to the right and `y` upwards from the lower left corner."""

    def __init__(self, width: int, height: int) -> None:
        self.pixels = np.full((height, width, 3), 255, np.uint8)
        self.x, self.y = np.arange(width)[None, :], np.arange(height)[::-1, None]

    def fill(self, inside: np.ndarray, colour: Colour) -> None:
        self.pixels[inside] = colour

    def disc(self, x: float | np.ndarray, y: float | np.ndarray, radius: float, colour: Colour) -> None:
        self.fill((self.x - x) ** 2 + (self.y - y) ** 2 <= radius**2, colour)

    def box(self, left: float, right: float, bottom: float, top: float, colour: Colour) -> None:
        self.fill((left <= self.x) & (self.x <= right) & (bottom <= self.y) & (self.y <= top), colour)

    def rod(self, x: float, y: float, dx: float, dy: float, radius: float, colour: Colour) -> None:
        along = np.clip(((self.x - x) * dx + (self.y - y) * dy) / (dx**2 + dy**2), 0, 1)
        self.disc(x + along * dx, y + along * dy, radius, colour)
