"""A run's `report.html`: one page with no script, which needs no other file."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from html import escape
from importlib import resources
from typing import Any, NamedTuple

from ..recipe import Recipe
from .drawing import chart, label_map, picture
from .error_analysis import Mistake

REFRESH_SECONDS = 10
MAX_CLASSES, MAX_EPOCHS_LISTED = 30, 20
PARTS = {"train": "training", "val": "validation"}

Naming = Callable[[int], str]


class Findings(NamedTuple):
    """Of the latest validation."""

    confusion: Counter[tuple[int, int]]
    worst: list[Mistake]
    classes: list[str]
    paths: list[str] | None


def render(
    title: str, status: str, history: Sequence[dict[str, Any]], found: Findings, rest: str, *, refresh: bool
) -> str:
    """`rest` is the HTML that ends the page."""
    names = found.classes

    def name(label: int) -> str:
        return escape(names[label]) if 0 <= label < len(names) else "NaN" if label < 0 else str(label)

    body = f"<h1>{escape(title)}</h1><p>{escape(status)}</p>"
    if history:
        body += _curves(history) + _epochs(history)
    if found.confusion:
        body += _confusion(found.confusion, name)
    if found.worst:
        cards = "".join(_card(mistake, name, found.paths) for mistake in found.worst)
        body += "<h2>Worst mistakes</h2><p>Validation samples, counted from 0, with the highest loss first.</p>"
        body += f'<div class="cards">{cards}</div>'
    body += rest
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        + f'<meta http-equiv="refresh" content="{REFRESH_SECONDS}">'
        * refresh
        + f"<title>{escape(title)}</title><style>{resources.files(__package__).joinpath('report.css').read_text()}"
        f"</style></head><body>{body}</body></html>\n"
    )


def _curves(history: Sequence[dict[str, Any]]) -> str:
    curves: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for part, _, name in (key.partition("_") for key in history[0]):
        if part in PARTS:
            curves[name][part] = [line[f"{part}_{name}"] for line in history]
    for name in filter(lambda key: key.startswith("rate"), history[-1]):
        curves[name]["train"] = [line.get(name, math.nan) for line in history]
    figures = ""
    for name, own in curves.items():
        key = " ".join(f'<span class="{part}">&#9644; {PARTS[part]}</span>' for part in own)
        figures += f"<figure><b>{escape(name)}</b> by epoch {key}{chart(own)}</figure>"
    return f'<div class="charts">{figures}</div>'


def _epochs(history: Sequence[dict[str, Any]]) -> str:
    rows = "<tr>" + "".join(f"<th>{escape(name)}</th>" for name in history[-1]) + "</tr>"
    for line in history[-MAX_EPOCHS_LISTED:]:
        cells = [line.get(name, math.nan) for name in history[-1]]
        rows += "<tr>" + "".join(f"<td>{x if isinstance(x, int) else f'{x:.4g}'}</td>" for x in cells) + "</tr>"
    return f'<details><summary>The latest epochs</summary><div class="wide"><table>{rows}</table></div></details>'


def _confusion(counts: Counter[tuple[int, int]], name: Naming) -> str:
    totals, involved = Counter[int](), Counter[int]()
    for (label, guess), count in counts.items():
        totals[label] += count
        involved.update(dict.fromkeys((label, guess), count * (label != guess)))
    shown = sorted(label for label, _ in involved.most_common(MAX_CLASSES))
    rows = "<tr><th></th>" + "".join(f"<th><div>{name(guess)}</div></th>" for guess in shown) + "<th>recall</th></tr>"
    for label in filter(totals.__contains__, shown):
        rows += f"<tr><th>{name(label)}</th>"
        for guess in shown:
            count, style = counts[label, guess], "right" if guess == label else "wrong"
            rows += f'<td class="{style}" style="--share:{(count / totals[label]) ** 0.5:.2f}">{count or ""}</td>'
        rows += f"<td>{counts[label, label] / totals[label]:.1%}</td></tr>"
    cut = f" These are the {MAX_CLASSES} most confused of {len(involved):,} classes." * (len(involved) > MAX_CLASSES)
    return (
        "<h2>Confusion matrix</h2><p>On the validation data, with the latest weights. "
        f'Rows are true classes, and columns the answers.{cut}</p><div class="wide"><table class="confusion">{rows}'
        "</table></div>"
    )


def _card(mistake: Mistake, name: Naming, paths: list[str] | None) -> str:
    pictures, text, label, guess = picture(mistake.x), "", mistake.label, mistake.guess
    if label is not None and guess is not None:
        if label.size == 1:
            text = f"<b>{name(label.item())}</b><br>taken for {name(guess.item())}<br>"
        elif label.ndim > 2:
            pictures, text = pictures + label_map(label[0]) + label_map(guess[0]), "input, labels, answers<br>"
    file = f"<br>{escape(paths[mistake.sample])}" if paths else ""
    note = f"<small>sample {mistake.sample}, loss {mistake.loss:.3g}{file}</small>"
    return f"<figure><div>{pictures}</div><figcaption>{text}{note}</figcaption></figure>"


def setup(recipe: Recipe, settings: dict[str, Any]) -> str:
    facts = {"device": recipe.net.handler._backend.description, "precision": recipe.dtype.name} | settings
    rows = "".join(f"<tr><th>{name}</th><td>{escape(_text(fact))}</td></tr>" for name, fact in facts.items())
    tables = f'<table class="facts">{rows}</table>'
    for name, net in recipe.networks.items():
        title = f"{name}\n" * (len(recipe.networks) > 1)
        tables += f'<pre class="wide">{escape(title + net.summary())}</pre>'
    return f"<h2>Setup</h2>{tables}"


def _text(setting: Any) -> str:
    if isinstance(setting, dict):
        options = [f"{name}={_text(x)}" for name, x in setting.items() if x and name != "kind"]
        return f"{setting.get('kind', '')}({', '.join(options)})"
    return f"[{', '.join(map(_text, setting))}]" if isinstance(setting, list) else str(setting)
