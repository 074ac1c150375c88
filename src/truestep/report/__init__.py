"""The HTML report: one self-contained page about one or more runs."""

from truestep.report.page import write_report

__all__ = ["write_report"]
