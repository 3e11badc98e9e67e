import pytest

from cake.kernels import catalog
from cake.verify import check
from cake.verify.render import render_report
from cake.verify.static import check_static


@pytest.mark.parametrize("name", catalog.schedules())
def test_every_schedule_is_proved_on_each_of_its_targets(name):
    schedule, proved = catalog.schedule_named(name), []
    for target in schedule.targets:
        program = schedule.trace(target=target)
        if program.kernels in proved:
            # Only the static rules depend on the target.
            assert not [found for found in check_static(program) if found.severity == "error"]
            continue
        report = check(program)
        assert report.verdict == "proved", f"{target}: {render_report(report)}"
        proved.append(program.kernels)
