"""A comparison as static HTML that needs no kernel, script or network."""

from autotune.comparing.results import HEADINGS, Row, Standings
from notebook_ext.charts import ACCENT, MUTED, chart, data_uri
from notebook_ext.rendering import render

_WRONG = "#e0605a"
_LABEL_LENGTH = 36


def render_comparison(standings: Standings) -> str:
    timed = [row for row in standings.rows if row.steady_ms]
    image = _bars(timed, standings.fastest) if len(timed) > 1 else None
    return render("comparison", standings=standings, headings=HEADINGS, image=image)


def _bars(rows: list[Row], fastest: Row | None) -> str:
    times = [row.steady_ms or 0.0 for row in rows]
    ranges = [row.steady_range_ms or (ms, ms) for row, ms in zip(rows, times, strict=True)]
    colours = [_WRONG if row.status == "wrong" else ACCENT if row is fastest else MUTED for row in rows]
    # One slow round must not squeeze the bars.
    reach = min(max(high for _, high in ranges), 1.25 * max(times))
    with chart(8.2, 0.55 + 0.28 * len(rows)) as figure:
        axes = figure.subplots()
        axes.barh(range(len(rows)), times, height=0.62, color=colours)
        for place, (row, (low, high)) in enumerate(zip(rows, ranges, strict=True)):
            end = min(high, reach)
            axes.plot([low, end], [place, place], color=axes.xaxis.label.get_color(), linewidth=1)
            text = row.figures[1] + (", wrong answer" if row.status == "wrong" else "")
            axes.annotate(text, (end, place), xytext=(5, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(rows)), [row.backend[:_LABEL_LENGTH] for row in rows])
        axes.tick_params(axis="y", length=0)
        axes.set_xlim(0, 1.25 * reach)
        axes.invert_yaxis()
        axes.set_xlabel("Milliseconds a call; lines span the rounds")
        return data_uri(figure)
