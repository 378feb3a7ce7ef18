"""Turns the output of `tmux capture-pane -p -e -N` into an SVG. Each character must be one cell wide."""

import html
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

WIDTH, HEIGHT, MARGIN = 8, 18, 12
BACKGROUND, FOREGROUND = "#14171c", "#d4d8de"
COLOURS = [BACKGROUND, "#f2676f", "#8fce7a", "#e8c264", "#68a8f0", "#c98be0", "#56c2d0", FOREGROUND]
BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Pen:
    colour: str = FOREGROUND
    bold: bool = False
    dim: bool = False
    reverse: bool = False

    def after(self, parameters: str) -> "Pen":
        pen, codes = self, (int(code or 0) for code in parameters.split(";"))
        for code in codes:
            match code:
                case 0:
                    pen = Pen()
                case 1:
                    pen = replace(pen, bold=True)
                case 2:
                    pen = replace(pen, dim=True)
                case 7:
                    pen = replace(pen, reverse=True)
                case 38:
                    _, number = next(codes), next(codes)
                    pen = replace(pen, colour=COLOURS[number % 8])
                case 39:
                    pen = replace(pen, colour=FOREGROUND)
                case _ if 30 <= code <= 37:
                    pen = replace(pen, colour=COLOURS[code - 30])
        return pen


def box(column: float, row: float, columns: float, rows: float, paint: str) -> str:
    x, y = MARGIN + column * WIDTH, MARGIN + row * HEIGHT
    return f'<rect x="{x:g}" y="{y:g}" width="{columns * WIDTH:g}" height="{rows * HEIGHT:g}" {paint}/>'


def shapes(text: str, column: int, row: int, pen: Pen) -> Iterator[str]:
    """Each word is placed by itself, and bars are boxes, so that no font can shift the columns."""
    if pen.reverse:
        yield box(column, row, len(text), 1, f'fill="{pen.colour}" shape-rendering="crispEdges"')
    paint = f'fill="{BACKGROUND if pen.reverse else pen.colour}"' + ' opacity=".58"' * pen.dim
    for word in re.finditer(f"[{BARS}]|─+|[^ ─{BARS}]+", text):
        start, length = column + word.start(), len(word[0])
        if word[0] in BARS:
            part = (BARS.index(word[0]) + 1) / len(BARS)
            yield box(start, row + 1 - part, 0.875, part, paint)
        elif word[0].startswith("─"):
            yield box(start, row + 0.5, length, 1 / HEIGHT, paint)
        else:
            place = f'x="{MARGIN + start * WIDTH}" y="{MARGIN + row * HEIGHT + 13}" textLength="{length * WIDTH}"'
            weight = ' font-weight="bold"' * pen.bold
            yield f"<text {place} {paint}{weight}>{html.escape(word[0])}</text>"


def main() -> None:
    lines, pen, columns = sys.stdin.read().splitlines(), Pen(), 0
    body: list[str] = []
    for row, line in enumerate(lines):
        column = 0
        for parameters, text in re.findall(r"\x1b\[([0-9;]*)m|([^\x1b]+)", line):
            if text:
                body.extend(shapes(text, column, row, pen))
                column += len(text)
            else:
                pen = pen.after(parameters)
        columns = max(columns, column)
    width, height = columns * WIDTH + 2 * MARGIN, len(lines) * HEIGHT + 2 * MARGIN
    font = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="13.3"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" {font}>')
    print(f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>', *body, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
