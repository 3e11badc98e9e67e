"""Time the generated schedules of PyTorch functions beside torch.compile, with no search. Needs a GPU.

    python benchmarks/schedules.py DIR [NAME...] [--others | --fresh] [--most N] [--at-once N]

The functions are those of `operators.py`, or else of `functions.py` or `fresh.py`. Each schedule is estimated before
anything is timed, and checked against the float64 oracle afterwards. DIR keeps the estimates, the times and the IR, for
`cost/unseen.py` to score and `learning/transfer.py` to replay.
"""

import argparse
import itertools
import multiprocessing
import sys
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from queue import Queue
from statistics import geometric_mean

import torch
from fresh import FUNCTIONS as FRESH
from functions import arguments_of, as_declared
from operators import FUNCTIONS, OTHERS, case

from cake import ScheduleError
from cake.cost import measurements
from cake.dispatch import loading
from cake.evolve.contracts import find_contract
from cake.evolve.evaluate.cases import Case
from cake.evolve.floor import floor_of
from cake.evolve.records import Refusal
from cake.frontends.contract.original import type_of
from cake.frontends.optimize import Derivation
from cake.measure.timing import measure
from cake.runtime.executable import Executable

sys.path.append(str(Path(__file__).with_name("cost")))
from unseen import ROOT, TARGET, freeze, is_admitted

SPAWN = multiprocessing.get_context("spawn")


def settings_of(schedule):
    """All of them: the defaults, then those that differ in one parameter, and so on."""
    defaults = {name: schedule.parameters[name] for name in schedule.signature.tunable}
    choices = [dict.fromkeys((defaults[name], *values)) for name, values in schedule.signature.tunable.items()]
    every = [dict(zip(defaults, values, strict=True)) for values in itertools.islice(itertools.product(*choices), 4096)]
    return sorted(every, key=lambda setting: sum(setting[name] != defaults[name] for name in defaults))


def candidates(folder):
    """Each schedule with its defaults; then their other settings, in turn. Only those that a search would time."""
    seeds = {path.stem: loading.load(str(path)) for path in sorted(folder.glob("seeds/*.py"))}
    rounds = itertools.zip_longest(*([(stem, each) for each in settings_of(seed)] for stem, seed in seeds.items()))
    for stem, setting in filter(None, itertools.chain.from_iterable(rounds)):
        trace = cache(partial(seeds[stem].trace, target=TARGET, parameters=setting))
        with suppress(ScheduleError):
            if is_admitted(trace()):
                yield f"{stem} {setting}", trace, None


@torch.no_grad()
def record(name, folder, most):
    """Prints the fastest schedule's time, and gives its ratio to torch.compile if all schedules are right."""
    with tempfile.TemporaryDirectory() as temporary:
        workload = find_contract(str(Derivation(*case(name, "meta")).write(Path(temporary)))).workload
        planned = freeze(name, itertools.islice(candidates(Path(temporary)), most), folder)
        function, inputs = case(name, "cuda")
        named = as_declared(workload, workload.reference.read, arguments_of(workload.reference, function, inputs))
        named = {key: x.clone(memory_format=torch.contiguous_format) for key, x in named.items()}
        launches = {each.variant: Executable(each.program) for each in planned}
        torch.compiler.reset()
        (compiled := partial(torch.compile(function), *inputs))()
        buffers = [buffer_for(workload, key, named) for key in workload.arguments]
        calls = {variant: partial(launch, *buffers) for variant, launch in launches.items()}
        timings = measure({"compile": compiled, **calls}, warmup=1)
        measurements.save(measurements.with_times(planned, map(timings.get, calls)), folder / f"{name}.json.xz", ROOT)
        best, theirs = min(calls, key=lambda variant: timings[variant].gpu_us), timings["compile"].gpu_us
        ours = timings[best].gpu_us
        print(
            f"{name}: cake {ours:.1f}, compile {theirs:.1f}, floor {floor_of(workload).time_us:.0f} us on "
            f"{timings[best].card}; {theirs / ours:.2f}x; the best of {len(calls)} is {best}",
            flush=True,
        )
        del function, inputs, compiled, buffers, calls
        return theirs / ours if are_right(name, workload, named, launches) else None


def buffer_for(workload, key, named):
    if key in named:
        return named[key].clone() if key in workload.written else named[key]
    return torch.empty(workload.extents(key, workload.shape), dtype=type_of(workload.dtype(key)), device="cuda")


def are_right(name, workload, named, launches):
    example = Case(workload, "example", workload.shape, named, workload.expected(named, workload.shape), "cuda")
    errors = []
    for variant, launch in launches.items():
        try:
            errors.append(example.run(launch, "gpu") / workload.tolerance)
        except Refusal as refusal:
            print(f"{name}: {variant} is wrong: {refusal}", flush=True)
    print(f"{name}: {len(errors)} are right, within {max(errors, default=0):.2f} of the tolerance", flush=True)
    return len(errors) == len(launches)


def attempt(name, folder, most):
    """After a fault of the card this raises, and its process is replaced."""
    try:
        ratio = record(name, folder, most)
    except Exception as problem:
        print(f"{name}: failed: {type(problem).__name__}: {' '.join(str(problem).split())[:300]}", flush=True)
        ratio = None
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return ratio


def in_a_process(idle, task, name):
    process = idle.get()
    try:
        return process.submit(task, name).result()
    except (RuntimeError, BrokenExecutor):
        process.shutdown()
        process = ProcessPoolExecutor(1, SPAWN)
        return None
    finally:
        idle.put(process)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--others", action="store_true", help="all the functions of functions.py")
    parser.add_argument("--fresh", action="store_true", help="all the functions of fresh.py")
    parser.add_argument("--most", type=int, default=6, metavar="N", help="schedules and settings of each function")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="processes")
    options = parser.parse_args()
    if unknown := set(options.names) - {*FUNCTIONS, *OTHERS, *FRESH}:
        parser.error(f"there is no function {', '.join(unknown)}")
    names, idle = options.names or list(FRESH if options.fresh else OTHERS if options.others else FUNCTIONS), Queue()
    options.folder.mkdir(parents=True, exist_ok=True)
    for _ in range(options.at_once):
        idle.put(ProcessPoolExecutor(1, SPAWN))
    task = partial(attempt, folder=options.folder, most=options.most)
    with ThreadPoolExecutor(options.at_once) as threads:
        found = zip(names, threads.map(partial(in_a_process, idle, task), names), strict=True)
        ratios = {name: ratio for name, ratio in found if ratio}
    if ratios:
        mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print(f"{len(ratios)} of {len(names)} are right: {mean:.2f}x; worst {worst}, {ratios[worst]:.2f}x")


if __name__ == "__main__":
    main()
