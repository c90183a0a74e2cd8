"""Draws a race as SVG: for each case, every contender's speed as a share of the fastest."""

import math
from html import escape

from .table import UNITS, Table, speed

OUR_COLOURS = ["#0b62a4", "#4fb0e8"]
PEER_COLOURS = ["#6b6b6b", "#a3a3a3", "#c9b99b"]
WIDTH, LEFT, LONGEST, TOP, BAR, GAP = 760, 200, 470, 62, 11, 12


def svg(table: Table) -> str:
    peers = dict.fromkeys(rival for rivals in table.rivals.values() for rival in rivals)
    colours = dict(zip(table.rivals, OUR_COLOURS, strict=False)) | dict(zip(peers, PEER_COLOURS, strict=False))
    shapes = [_text(12, 22, f"{table.title} (a longer bar is faster)", 'font-size="15" font-weight="bold"')]
    for place, (name, colour) in enumerate(colours.items()):
        shapes += [_bar(12 + 148 * place, 35, BAR, colour), _text(28 + 148 * place, 44, name)]

    y = TOP
    for case, row in table.figures.items():
        speeds = {name: speed(case, row[name]) for name in colours if not math.isnan(row[name])}
        shapes.append(_text(LEFT - 8, y + BAR * len(speeds) / 2 + 4, case, 'text-anchor="end"'))
        for name, own in speeds.items():
            length = LONGEST * own / max(speeds.values())
            label = f"{float(f'{row[name]:.3g}'):g} {UNITS[case.split('-')[0]]}"
            shapes += [_bar(LEFT, y, length, colours[name]), _text(LEFT + length + 5, y + 9, label, 'font-size="10"')]
            y += BAR
        y += GAP
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 1}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'
