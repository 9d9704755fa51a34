"""Draws the README's picture: `turnpack inspect ... | python docs/draw_inspect.py > docs/inspect.svg`."""

import html
import re
import sys

_LINE, _LETTER, _MARGIN = 19, 8.5, 16


def coloured(line: str) -> str:
    if re.search(r", line \d+: ", line):
        return f'<tspan fill="#79c0ff">{html.escape(line)}</tspan>'
    return re.sub("⟦.*?⟧", r'<tspan fill="#56d364" font-weight="bold">\g<0></tspan>', html.escape(line))


def draw(output: str) -> str:
    lines = output.rstrip().splitlines()
    width, height = round(max(map(len, lines)) * _LETTER) + 2 * _MARGIN, len(lines) * _LINE + 2 * _MARGIN
    texts = (
        f'<text x="{_MARGIN}" y="{_MARGIN + 14 + n * _LINE}">{coloured(line)}</text>' for n, line in enumerate(lines)
    )
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="monospace" '
        'font-size="14" fill="#9198a1">',
        '<rect width="100%" height="100%" rx="8" fill="#0d1117"/>',
        *texts,
        "</svg>",
    ])  # fmt: skip


if __name__ == "__main__":
    print(draw(sys.stdin.read()))
