"""Predicting a program's time without running it, and measuring where its time goes."""

from cake.cost.calibration import Calibration, calibration_for
from cake.cost.model import estimate
from cake.cost.result import Estimate, Hint

__all__ = ["Calibration", "Estimate", "Hint", "calibration_for", "estimate"]
