"""The cost model on kernels that it has not seen: predictions are frozen first, and then the kernels are timed.

    python benchmarks/cost/unseen.py DIR [OP...]    # on a GPU: freeze and time each op's routes, then score
    python benchmarks/cost/unseen.py DIR --score    # only score a folder, such as `../schedules.py` makes, or a file
    python benchmarks/cost/unseen.py DIR --score --against OTHER    # and the ceiling that noise sets

The default is every op of the library that no fit has seen.
"""

import argparse
import datetime
import json
from functools import partial
from pathlib import Path
from statistics import median

from cake import ScheduleError
from cake.cli.output import table
from cake.cost import estimate, measurements
from cake.cost.fit import score
from cake.cost.measurements import Measurement
from cake.dispatch import catalog
from cake.evolve.contract_data import contract_data
from cake.evolve.evaluate.tracing_child import trace_call
from cake.evolve.learn.harness import shipped
from cake.measure.samples import sample_arguments
from cake.runtime.compiler import compile_program
from cake.runtime.ptxas import is_slow
from cake.verify import check

ROOT = Path(__file__).resolve().parents[2]
TARGET = "sm_90a"
FITTED = ("matmul", "kmeans-assign", "kmeans-lloyd", "knn", "kda-prefill", "kda-decode")
MOST_ERROR, LEAST_SPEARMAN = 0.08, 0.85


def routes(name):
    op = catalog.op_named(name)
    workload, family = op.contract, op.on(TARGET)
    shape = workload.shape
    call = {
        key: list(workload.extents(key, shape)) if key in workload.tensors else shape[key] for key in workload.arguments
    }
    request = {"dtypes": {key: workload.dtype(key).name for key in workload.tensors}, "target": TARGET}
    for route in family.routes:
        if route == family.fallback or family.admits(route, shape):
            yield str(route), partial(trace_call, family.schedule(route), call, request), workload


def freeze(name, candidates, folder):
    """Writes the predictions, and gives the measurements that are to be taken."""
    planned, predicted = [], {}
    for variant, trace, workload in candidates:
        try:
            program = trace()
            data = {key: each.tolist() for key, each in (contract_data(workload, program) if workload else {}).items()}
            found = estimate(program, data=data, hints=False)
        except (ScheduleError, TypeError, ValueError) as refusal:
            print(f"left out: {name} {variant}: {refusal}"[:200])
            continue
        planned.append(Measurement("library" if workload else "generated", name, variant, program, data=data))
        times = {"model": found.time_us, "harness": shipped().corrected(found, program).time_us}
        predicted[variant] = {key: round(us, 2) for key, us in times.items()} | {"guessed": bool(found.guesses)}
    save_predictions({name: predicted}, datetime.datetime.now(datetime.UTC).isoformat(), folder / f"{name}.json.xz")
    return planned


def predictions_beside(times):
    return times.with_name(times.name.replace(".json.xz", ".predicted.json"))


def save_predictions(predicted, frozen, times):
    document = {"version": 2, "frozen": frozen, "predicted_us": predicted}
    predictions_beside(times).write_text(json.dumps(document) + "\n")


def recorded(path):
    """Of a folder, or of one file of times: the measurements, their predictions, and when the last were frozen."""
    files = sorted(path.glob("*.json.xz")) if path.is_dir() else [path]
    documents = [json.loads(predictions_beside(each).read_text()) for each in files]
    predicted = {name: own for each in documents for name, own in each["predicted_us"].items()}
    rows = [each for file in files for each in measurements.load(file)]
    return rows, predicted, max((each["frozen"] for each in documents), default="")


def is_admitted(program):
    """Only what `cake evolve` would time."""
    try:
        return not check(program).errors and not any(
            is_slow(found.code.id, found.details) for found in compile_program(program).diagnostics
        )
    except ScheduleError:
        return False


def time(name, planned, folder):
    arguments = {}

    def shared(each):
        key = each.program.arguments, each.program.example
        return arguments.get(key) or arguments.setdefault(key, sample_arguments(each.program, data=each.data))

    if admitted := [each for each in planned if is_admitted(each.program)]:
        measurements.save(measurements.measure_all(admitted, shared), folder / f"{name}.json.xz", ROOT)
    print(f"{name}: timed {len(admitted)} of {len(planned)}", flush=True)


def report(path):
    """Whether the bar is met, by the estimate that users get."""
    rows, frozen, _ = recorded(path)
    names = dict.fromkeys(each.workload for each in rows)
    lines = []
    for name in [*names, "together"] if rows else []:
        own = [each for each in rows if name in (each.workload, "together")]
        lines.append([name, len(own), sum(frozen[each.workload][each.variant]["guessed"] for each in own)])
        for kind in ("model", "harness"):
            found = score(own, lambda each, kind=kind: frozen[each.workload][each.variant][kind])
            rank = median(found.spearman.values()) if found.spearman else None
            lines[-1] += [f"{found.median_error:.1%}", "" if rank is None else f"{rank:.2f}"]
    print(table(["", "times", "guessed", "model: median error", "Spearman", "with the harness", "Spearman"], lines))
    met = bool(rows) and found.median_error <= MOST_ERROR and (rank or 0) >= LEAST_SPEARMAN
    print(f"The bar of {MOST_ERROR:.0%} and {LEAST_SPEARMAN} is {'met' if met else 'missed'}.")
    return met


def report_noise(path, other):
    """A second recording of the same schedules, scored as if it were a prediction."""
    again = {(each.workload, each.variant): each.time_us for each in recorded(other)[0]}
    rows = [each for each in recorded(path)[0] if (each.workload, each.variant) in again]
    found = score(rows, lambda each: again[each.workload, each.variant])
    print(table(["two recordings", "Spearman"], [[name, f"{rank:.2f}"] for name, rank in found.spearman.items()]))
    rank = median(found.spearman.values())
    print(f"{found.count} times differ by a median of {found.median_error:.1%}, and are ranked alike at {rank:.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="OP")
    parser.add_argument("--score", action="store_true", help="time nothing")
    parser.add_argument("--against", type=Path, metavar="OTHER", help="another recording of the same schedules")
    parser.add_argument("--keep", type=Path, metavar="NAME.json.xz", help="gather DIR in this file, and one beside it")
    options = parser.parse_args()
    for name in () if options.score else options.names or [name for name in catalog.ops() if name not in FITTED]:
        options.folder.mkdir(parents=True, exist_ok=True)
        time(name, freeze(name, routes(name), options.folder), options.folder)
    report(options.folder)
    if options.against:
        report_noise(options.folder, options.against)
    if options.keep:
        rows, predicted, frozen = recorded(options.folder)
        measurements.save(rows, options.keep, preset=6)
        save_predictions(predicted, frozen, options.keep)


if __name__ == "__main__":
    main()
