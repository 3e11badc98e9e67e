"""The verifier. `check` runs every layer; `rule` registers a check of your own."""

from cake.verify.report import Report
from cake.verify.rules import Subject, rule
from cake.verify.verifier import check

__all__ = ["Report", "Subject", "check", "rule"]
