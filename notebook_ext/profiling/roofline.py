"""The roofline chart: each kernel's pace against the most that its arithmetic intensity allows."""

from __future__ import annotations

from matplotlib.ticker import EngFormatter, NullLocator, StrMethodFormatter

from autotune.profiling import Profile
from autotune.profiling.tables import KernelRow
from notebook_ext.charts import ACCENT, MUTED, chart, data_uri

_MOST_POINTS = 60
_ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def roofline(profile: Profile) -> str | None:
    """The chart as a data URI. None if no kernel's work is known."""
    series = [(each, colour) for each, colour in ((profile.eager, MUTED), (profile, ACCENT)) if each and each.roofline]
    if not series:
        return None
    peaks = profile.peaks
    ridge = peaks.flops / peaks.bandwidth
    with chart(7.6, 2.9) as figure:
        axes = figure.subplots()
        intensities = [ridge]
        for each, colour in series:
            rows = each.roofline[:_MOST_POINTS]
            # An op with no formula does about one operation for each element that it reads and writes.
            flops = [row.flops or row.moved_bytes / (2 * _ELEMENT_BYTES[peaks.dtype]) for row in rows]
            across = [count / row.moved_bytes for count, row in zip(flops, rows, strict=True)]
            up = [1e3 * count / row.ms for count, row in zip(flops, rows, strict=True)]
            areas = [14 + 420 * row.ms / each.ms for row in rows]
            label = "compiled" if each.compiled else "eager"
            axes.scatter(across, up, areas, color=colour, alpha=0.65, linewidths=0, label=label, zorder=3)
            if each is profile:
                axes.annotate(_name(rows[0]), (across[0], up[0]), (0, -21), textcoords="offset points", ha="center")
            intensities += across
        left, right = min(intensities) / 3, max(intensities) * 4
        axes.plot([left, ridge, right], [left * peaks.bandwidth, peaks.flops, peaks.flops], color=MUTED, linewidth=1.5)
        top = f"{EngFormatter('FLOP/s', places=0)(peaks.flops)} in {peaks.dtype}"
        axes.annotate(top, (right, peaks.flops), (0, 5), textcoords="offset points", ha="right")
        slope = (left * ridge) ** 0.5
        bandwidth = f"{peaks.bandwidth / 1e9:,.0f} GB/s"
        axes.annotate(bandwidth, (slope, slope * peaks.bandwidth), (-4, 6), textcoords="offset points", ha="right")
        axes.set(xscale="log", yscale="log", xlim=(left, right), xlabel="FLOPs for each byte moved", ylabel="FLOP/s")
        axes.margins(y=0.22)
        for axis, formatter in ((axes.xaxis, StrMethodFormatter("{x:g}")), (axes.yaxis, EngFormatter())):
            axis.set_major_formatter(formatter)
            axis.set_minor_locator(NullLocator())
        if len(series) > 1:
            for handle in axes.legend(loc="lower right").legend_handles:
                handle.set_sizes([40])  # type: ignore[union-attr]
        return data_uri(figure)


def _name(row: KernelRow) -> str:
    return (row.op or row.kernel).removeprefix("aten::")[:32]
