"""Samples as Prometheus reads them, written by OpenTelemetry's exporter."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from prometheus_client import CollectorRegistry, generate_latest

from duplex_mcp.telemetry.instruments import SCOPE
from duplex_mcp.telemetry.tally import BUCKETS, Sample

_CUMULATIVE = export.AggregationTemporality.CUMULATIVE


class _Exporter(PrometheusMetricReader):
    def __init__(self) -> None:
        self._own_registry = CollectorRegistry()
        super().__init__(scope_info_enabled=False, registry=self._own_registry)
        MeterProvider([self], shutdown_on_exit=False)  # a reader must have a provider, though this one stays empty

    def text_of(self, metrics: Sequence[export.Metric]) -> bytes:
        scope = export.ScopeMetrics(InstrumentationScope(SCOPE), metrics, "")
        self._receive_metrics(export.MetricsData([export.ResourceMetrics(Resource.create(), [scope], "")]))
        return generate_latest(self._own_registry)


def exposition(samples: Iterable[Sample]) -> bytes:
    by_name: defaultdict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_name[sample.name].append(sample)
    return _Exporter().text_of(
        [export.Metric(name, each[0].description, each[0].unit, _data(each)) for name, each in by_name.items()]
    )


def _data(samples: list[Sample]) -> export.DataT:
    if samples[0].kind == "histogram":
        histograms = [
            export.HistogramDataPoint(
                each.labels, 0, 0, sum(each.buckets), each.value, each.buckets, BUCKETS, None, None
            )
            for each in samples
        ]
        return export.Histogram(histograms, _CUMULATIVE)
    points = [export.NumberDataPoint(each.labels, 0, 0, each.value) for each in samples]
    return export.Sum(points, _CUMULATIVE, is_monotonic=samples[0].kind == "counter")
