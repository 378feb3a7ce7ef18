"""Figures as Markdown tables, and the races as a chart."""

import math
import statistics
from dataclasses import dataclass
from xml.sax.saxutils import escape

# The work, subvisor's figure, what it is compared with, and the ratio.
Row = tuple[str, str, str, str]


@dataclass
class Race:
    work: str
    samples: dict[str, list[float]]

    def rows(self) -> list[Row]:
        spooler = self.samples["task-spooler"]
        works = [self.work] + [""] * len(self.samples)
        return [
            (work, name, milliseconds(own), ratio(own, spooler))
            for work, (name, own) in zip(works, self.samples.items(), strict=False)
        ]


def milliseconds(samples: list[float]) -> str:
    median = f"{statistics.median(samples) * 1000:,.2f} ms"
    return f"{median} (p99 {statistics.quantiles(samples, n=100)[98] * 1000:.2f})" if len(samples) >= 100 else median


def ratio(ours: list[float], theirs: list[float]) -> str:
    return f"{statistics.median(ours) / statistics.median(theirs):,.2f}x"


def against(work: str, ours: list[float], name: str, theirs: list[float]) -> Row:
    return work, milliseconds(ours), f"{name}: {milliseconds(theirs)}", ratio(ours, theirs)


def beyond(work: str, ours: list[float], name: str, theirs: list[float]) -> Row:
    more = (statistics.median(ours) - statistics.median(theirs)) * 1000
    return work, milliseconds(ours), f"{name}: {milliseconds(theirs)}", f"{more:+.2f} ms"


def table(titles: Row, rows: list[Row]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [titles, ("---",) * 4, *rows]) if rows else ""


def chart(races: list[Race]) -> str:
    """Dots on a logarithmic scale, as the slowest takes a thousand times as long as the fastest."""
    left, decade, line = 190, 125, 18
    marks, y = [], 44
    for race in races:
        marks.append(f'<text x="12" y="{y}" font-weight="bold">{escape(race.work.replace("`", ""))}</text>')
        for name, samples in race.samples.items():
            y += line
            millis = statistics.median(samples) * 1000
            x = left + decade * (math.log10(millis) + 1)
            colour = "#0969da" if name.startswith("subvisor") else "#6e7781"
            marks.append(f'<text x="24" y="{y}" fill="{colour}">{escape(name)}</text>')
            marks.append(f'<circle cx="{x:.0f}" cy="{y - 4}" r="4.5" fill="{colour}"/>')
            marks.append(f'<text x="{x + 10:.0f}" y="{y}" fill="{colour}">{millis:,.{2 if millis < 10 else 0}f}</text>')
        y += line + 10
    grid = [
        f'<path d="M{x} 26V{y - line}" stroke="#e4e8ec"/><text x="{x}" y="18" text-anchor="middle">{label}</text>'
        for x, label in zip(range(left, 9999, decade), ["0.1 ms", "1 ms", "10 ms", "100 ms", "1 s"], strict=False)
    ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{y}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *grid, *marks, "</svg>\n"])
