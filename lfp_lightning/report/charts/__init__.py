"""Which charts each kind of record gets."""

from lfp_lightning.record import Record
from lfp_lightning.report.chart import Chart
from lfp_lightning.report.charts import lfp, lyapunov, plugin, spectrum

_BY_KIND = {"spectrum": spectrum.charts, "lfp": lfp.charts, "lyapunov": lyapunov.charts}


def charts(record: Record) -> list[Chart]:
    """The charts for which the record holds data."""
    return [chart for chart in _BY_KIND.get(record.kind, plugin.charts)(record) if not chart.blank]
