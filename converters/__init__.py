"""Converts episodes from other formats into a dataset, and checks the result. Nothing here imports TensorFlow."""

from converters.conversion.convert import convert
from converters.conversion.report import Converted
from converters.inspection.audit.anomalies import Anomaly, audit
from converters.inspection.batch_preview import preview
from converters.inspection.verify import Verdict, verify
from converters.model.episode import Episode

__all__ = ["Anomaly", "Converted", "Episode", "Verdict", "audit", "convert", "preview", "verify"]
