"""Rows as a table, as JSON and as a plot."""

import dataclasses
import html
import json
import math
import statistics
from pathlib import Path

from _race import Row


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(values: list[float]) -> str:
    middle = statistics.median(values)
    return f"{_number(middle)} ({_number(min(values))} to {_number(max(values))})"


def table(rows: list[Row]) -> str:
    lines = [["Work", "Starling", "Peer", "Its figure", "Ratio", "Aim"], ["---"] * 6]
    for row in rows:
        aim = "" if row.target is None else f"{row.target:g}{', missed' if row.is_short else ''}"
        figures = [_spread(row.ours), row.peer, _spread(row.theirs), _spread(row.ratios)]
        lines.append([f"{row.work}, {row.unit}", *figures, aim])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def plot(rows: list[Row]) -> str:
    """Each ratio's median and range on a logarithmic axis, with a tick at its aim."""
    height = 20 * len(rows) + 50

    def x(ratio: float) -> float:
        return round(620 + 110 * math.log10(min(max(ratio, 0.1), 300)), 1)

    def line(left: float, right: float, top: int, bottom: int, colour: str) -> str:
        return f'<path d="M{x(left)} {top}L{x(right)} {bottom}" stroke="{colour}"/>'

    parts = [f'<rect width="900" height="{height}" fill="white"/>']
    for ratio in (0.1, 1, 10, 100):
        parts.append(line(ratio, ratio, 10, height - 30, "#888" if ratio == 1 else "#ddd"))
        parts.append(f'<text x="{x(ratio)}" y="{height - 14}" text-anchor="middle">{ratio}</text>')
    parts.append(
        f'<text x="480" y="{height - 14}" text-anchor="end">times as good as the peer</text>'
    )
    for index, row in enumerate(rows):
        y, colour = 20 * index + 22, "#c33" if row.is_short else "#269"
        label = html.escape(f"{row.work}, against {row.peer}".replace("`", ""))
        parts.append(f'<text x="500" y="{y + 4}" text-anchor="end">{label}</text>')
        parts.append(line(min(row.ratios), max(row.ratios), y, y, colour))
        parts.append(
            f'<circle cx="{x(statistics.median(row.ratios))}" cy="{y}" r="4" fill="{colour}"/>'
        )
        if row.target is not None:
            parts.append(line(row.target, row.target, y - 7, y + 7, "black"))
    head = f'viewBox="0 0 900 {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])


def write(folder: Path, parts: dict[str, list[Row]]) -> None:
    """The files keep the parts of earlier calls that this one has not measured again."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "results.json"
    saved = json.loads(file.read_text()) if file.exists() else {}
    saved |= {name: [dataclasses.asdict(row) for row in rows] for name, rows in parts.items()}
    file.write_text(json.dumps(saved, indent=1))
    rows = [Row(**row) for part in saved.values() for row in part]
    (folder / "table.md").write_text(table(rows))
    (folder / "ratios.svg").write_text(plot([row for row in rows if row.target is not None]))
