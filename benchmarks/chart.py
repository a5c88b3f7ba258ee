"""Draws what `steps.py --save FILE` measured: `python -m benchmarks.chart FILE > docs/steps.svg`."""

import json
import sys
from pathlib import Path

LEFT, FULL, ROW = 140, 420, 46


def draw(rows):
    times = {}
    for row in rows:
        times.setdefault(row["network"], {})[row["contender"]] = row["milliseconds"]
    device = next(row["device"] for row in rows if "device" in row).partition(" (")[0]
    parts = [f'<text x="10" y="22" font-weight="bold">One training step, {device} (shorter is faster)</text>']
    for number, (name, contenders) in enumerate(times.items()):
        ours, top = contenders.pop("ours"), 40 + number * ROW
        peer = min(contenders.values())
        parts.append(f'<text x="10" y="{top + 22}">{name}</text>')
        bars = [(peer, "#b8bcc4", "torch.compile + graph"), (ours, "#1f6feb", f"gocunets_py, {ours / peer:.2f}x")]
        for line, (milliseconds, colour, label) in enumerate(bars):
            width, y = round(FULL * milliseconds / max(peer, ours)), top + 18 * line
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="16" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 6}" y="{y + 13}">{milliseconds:.3f} ms, {label}</text>')
    size = f'width="{LEFT + FULL + 240}" height="{44 + ROW * len(times)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text("utf-8"))))
