"""Time variants of the library's schedules, and keep the times with their IR for `accuracy.py`. Needs an H100.

python benchmarks/cost/measure.py FOLDER [FAMILY ...]
"""

import itertools
import sys
from pathlib import Path

from slowed import FAULTS, slowed

from cake import ScheduleError
from cake.cost import measurements
from cake.cost.measurements import Measurement
from cake.cost.microbenchmarks import microbenchmarks
from cake.runtime.compiler import compile_many
from cake.runtime.samples import sample_arguments

ROOT = Path(__file__).resolve().parents[2]


def grid(**choices):
    return [dict(zip(choices, chosen, strict=True)) for chosen in itertools.product(*choices.values())]


def text(settings):
    return " ".join(f"{name}={value}" for name, value in settings.items())


def variants(family, schedule, shapes, choices):
    traced = {}
    for shape, chosen in itertools.product(shapes, choices):
        static = {name: shape[name] for name in schedule.static if name in shape}
        key = text(static), text(chosen)
        try:
            traced[key] = traced.get(key) or schedule.trace(static, parameters=chosen)
        except ScheduleError:
            continue
        yield Measurement(family, f"{schedule.name} {text(shape)}", text(chosen), traced[key], shape)


def gemm():
    from cake.kernels.gemm.hopper import matmul_nt

    sizes = [(4096, 4096, 4096), (2048, 2048, 2048), (8192, 8192, 1024), (3000, 5000, 2000), (512, 8192, 8192)]
    choices = grid(cols=(256, 128, 64), stages=(2, 3, 4), blocks=(1, 2)) + grid(cols=(128,), stages=(6,), blocks=(1, 2))
    return variants("gemm", matmul_nt, [dict(zip("MNK", size, strict=True)) for size in sizes], choices)


def assign():
    from cake.kernels.clustering.assign import assign

    sizes = [(32, 65536, 1024, 128), (1, 262144, 256, 128), (4, 100000, 2048, 64), (1, 65536, 2048, 512)]
    choices = grid(teams=(1, 2, 3), width=(64, 128), stages=(1, 2, 4)) + grid(width=(64, 128), blocks=(2,))
    return variants("assign", assign, [dict(zip("BNKD", size, strict=True)) for size in sizes], choices)


def faults():
    for cause, (shape, parameters, slow_shape, slow_parameters) in FAULTS.items():
        yield Measurement("faults", cause, "healthy", slowed.trace(shape, parameters=parameters))
        yield Measurement("faults", cause, "slowed", slowed.trace(slow_shape, parameters=slow_parameters))


def micro():
    return [Measurement("micro", name, "", program) for name, program in microbenchmarks("sm_90a").items()]


FAMILIES = {family.__name__: family for family in (micro, gemm, assign, faults)}


def admitted(planned):
    """Those that compile without a warning. The model does not know of spills, so `cake check` screens for them."""
    programs = {id(each.program): each.program for each in planned}
    compiled = dict(zip(programs, compile_many(programs.values()), strict=True))
    return [each for each in planned if not compiled[id(each.program)].diagnostics]  # A refusal has some too.


def main(folder, *names):
    for name in names or FAMILIES:
        planned, drawn = list(FAMILIES[name]()), {}

        def arguments(each, drawn=drawn):
            key = each.workload, each.program.arguments, each.program.example
            if key not in drawn:
                drawn.clear()
                drawn[key] = sample_arguments(each.program, each.shape)
            return drawn[key]

        timed = measurements.measure_all(admitted(planned), arguments)
        measurements.save(timed, Path(folder, f"{name}.json.xz"), ROOT)
        print(f"{name}: timed {len(timed)} of {len(planned)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
