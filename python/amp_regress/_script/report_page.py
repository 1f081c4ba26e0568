"""report.html for a script: one file, with no script of its own."""

import html
import math
from collections.abc import Sequence

from amp_regress._script.verdict import Verdict

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 200, 70, 505, 16, 172
_MOST_POINTS = 1000

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.3em; } h2 { font-size: 1em; margin: 0; }
pre { overflow-x: auto; padding: 1em; background: #8881; }
main { display: grid; gap: 1.5em; grid-template-columns: repeat(auto-fit, minmax(320px, 1fr)); }
text { font-size: 12px; fill: currentColor; }
.frame { fill: none; stroke: #8886; } .series { fill: none; stroke: #37c; stroke-width: 1.5; }
circle { fill: #37c; } .fault { stroke: #d33; stroke-dasharray: 4 3; } .bad { fill: #d33; }
"""

Point = tuple[int, float]


def report_page(verdict: Verdict) -> str:
    explanation, report = verdict.explanation, verdict.report
    rows, first_step = (list(report.evidence.trace), report.first_step) if report else ([], 0)
    fault = explanation.first_fault.step if explanation.first_fault else None
    span = first_step, max(first_step + max(len(rows) - 1, 1), fault or 0)
    headroom = [
        (period.first_step, min(period.forward_bits, period.backward_bits))
        for period in explanation.headroom.periods
    ]

    def column(name: str) -> list[Point]:
        values = (getattr(row, name) for row in rows if explanation.is_training)
        return list(enumerate(values, first_step))

    plots = [
        _plot("Loss", column("loss"), span, fault, is_log=False),
        _plot("Gradient norm", column("grad_norm"), span, fault, is_log=True),
        _plot("Loss scale", column("loss_scale"), span, fault, is_log=True),
        _plot(
            "Headroom, in bits below overflow",
            [x for x in headroom if x[1] < math.inf],
            span,
            fault,
            is_log=False,
        ),
    ]
    summary = "\n".join([explanation.summary(False), *verdict.lines_on_files(False)]).strip("\n")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>amp_regress: {html.escape(explanation.verdict)}</title>\n<style>{_STYLE}</style>\n"
        f"<h1>amp_regress: {html.escape(explanation.headline)}</h1>\n"
        + (f"<pre>{html.escape(summary)}</pre>\n" if summary else "")
        + f"<main>\n{''.join(plots)}</main>\n"
        "<p>A dashed line marks the first fault, and a red &times; a value that is not "
        "finite.</p>\n</html>\n"
    )


def _plot(
    title: str, points: Sequence[Point], span: tuple[int, int], fault: int | None, is_log: bool
) -> str:
    def x_of(step: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (step - span[0]) / (span[1] - span[0]), 1)

    shown = _thinned([(x, y) for x, y in points if math.isfinite(y) and (y > 0 or not is_log)])
    parts = [
        f'<rect class="frame" x="{_LEFT}" y="{_TOP}" width="{_RIGHT - _LEFT}" '
        f'height="{_BOTTOM - _TOP}"/>',
        _label(_LEFT, _HEIGHT - 10, f"step {span[0]}", "start"),
        _label(_RIGHT, _HEIGHT - 10, str(span[1])),
    ]
    if shown:
        low, high = min(y for _, y in shown), max(y for _, y in shown)
        scale = math.log if is_log else float
        extent = scale(high) - scale(low)

        def y_of(value: float) -> float:
            share = (scale(value) - scale(low)) / extent if 0 < extent < math.inf else 0.5
            return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

        line = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in shown)
        parts.append(f'<polyline class="series" points="{line}"/>')
        parts += [
            f'<circle cx="{x_of(x)}" cy="{y_of(y)}" r="2"/>' for x, y in shown if len(shown) <= 50
        ]
        parts += [
            _label(_LEFT - 6, y_of(value) + 4, f"{value:.5g}") for value in sorted({low, high})
        ]
    else:
        parts.append(_label((_LEFT + _RIGHT) / 2, _HEIGHT / 2, "no finite value", "middle"))
    bad = sorted({round(x_of(x)) for x, y in points if not math.isfinite(y)})
    parts += [
        f'<text class="bad" x="{x}" y="{_TOP - 3}" text-anchor="middle">&times;</text>' for x in bad
    ]
    if fault is not None:
        x = x_of(max(fault, span[0]))
        parts.append(
            f'<line class="fault" x1="{x}" x2="{x}" y1="{_TOP}" y2="{_BOTTOM}">'
            f"<title>first fault, at step {fault}</title></line>"
        )
    return (
        f'<section><h2>{title}</h2><svg role="img" aria-label="{title}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg></section>\n'
    )


def _label(x: float, y: float, text: str, anchor: str = "end") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def _thinned(points: list[Point]) -> list[Point]:
    """Keeps the least and the greatest of each stretch, so that no spike is lost."""
    size = math.ceil(2 * len(points) / _MOST_POINTS) or 1
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(each, key=lambda x: x[1]) for each in stretches for pick in (min, max)})
