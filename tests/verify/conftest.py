import linecache

import pytest

from cake.ir.diagnostics import ScheduleError
from cake.verify import Report, check
from cake.verify.render import render_report


class Judge:
    @staticmethod
    def report(schedule, **parameters):
        try:
            return check(schedule.trace(parameters=parameters))
        except ScheduleError as refusal:
            return Report("error", refusal.diagnostics)

    def proves(self, schedule, **parameters):
        report = self.report(schedule, **parameters)
        assert report.verdict == "proved", render_report(report)
        return report

    def refuses(self, schedule, code, at, also=None, **parameters):
        """`at` is text on the line that the error points to, and `also` on one of its other lines."""
        report = self.report(schedule, **parameters)
        assert report.verdict == "error", render_report(report)
        found = report.errors[0]
        assert found.code.id == code and at in linecache.getline(found.where.file, found.where.line), render_report(
            report
        )
        others = [linecache.getline(place.file, place.line) for _, place in found.related]
        assert also is None or any(also in line for line in others), render_report(report)
        return found


@pytest.fixture
def judge():
    return Judge()
