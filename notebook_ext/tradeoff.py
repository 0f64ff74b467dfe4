"""The chart of time against error, for the sets of formats that `precision` tried."""

from autotune.report.precision import PrecisionReport
from notebook_ext.charts import ACCENT, MUTED, chart, data_uri


def tradeoff_chart(report: PrecisionReport) -> str:
    """The chart as a data URI. Unless every set was timed, it shows the weights' bytes in place of time."""
    is_timed = all(each.ms is not None for each in report.tried)
    points = [(each.error, (each.ms or 0.0) if is_timed else each.nbytes / 1e6) for each in report.tried]
    with chart(4.6, 2.4) as figure:
        axes = figure.subplots()
        axes.scatter(*zip(*points, strict=True), color=MUTED, label="tried")
        axes.scatter(*points[report.tried.index(report.chosen)], color=ACCENT, s=70, label="chosen")
        axes.axvline(report.max_error, color=MUTED, linestyle="--", linewidth=1, label="max_error")
        axes.set(xlabel="Relative error", ylabel="Linear layers, ms" if is_timed else "Their weights, MB")
        axes.set_ylim(bottom=0)
        axes.legend()
        return data_uri(figure)
