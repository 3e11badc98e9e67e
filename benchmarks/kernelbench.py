"""KernelBench's levels 1 and 2 in bf16, from your own checkout of it.

    python benchmarks/kernelbench.py CHECKOUT covered    # schedules are generated at the real sizes; needs no GPU
    python benchmarks/kernelbench.py CHECKOUT right      # the first is right in the simulator, at reduced sizes
    python benchmarks/kernelbench.py CHECKOUT faster     # on a GPU: the best of the first three, untuned, against eager

`faster` takes the problems in a fixed random order until `--seconds` are up, so those it reaches are a fair sample.
Without a GPU it goes through the same steps in the simulator, at reduced sizes, and times nothing.

Every problem counts, refused ones too. `cake evolve PROBLEM.py --cast bf16` does a whole search for one of them.
"""

import argparse
import ast
import math
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from functions import arguments_of, error_of

import cake
from cake.dispatch import loading
from cake.evolve.contracts import find_contract
from cake.evolve.evaluate.cases import make_case
from cake.evolve.evaluate.screening import simulate_cases
from cake.frontends.contract import Original
from cake.frontends.dropin import Program
from cake.frontends.kernelbench import instantiate
from cake.frontends.optimize import Derivation
from cake.measure.timing import measure
from cake.runtime.compiler import compile_program
from cake.runtime.device import chosen_device

TRIED = 3
LARGEST_CHECKED = 1 << 31
"""With more bytes than this, values are checked on a few rows: the float64 oracle would take most of a card."""
SPAWN = multiprocessing.get_context("spawn")


def derive(problem, folder, device):
    """The generated schedules' files. Raises `ValueError` for a problem that is not covered."""
    if not (folder / "contract.py").exists():
        derivation = Derivation(*instantiate(problem, cake.bf16, device))
        if derivation.uncovered:
            raise ValueError(derivation.uncovered[0].what)
        derivation.write(folder)
    return sorted(folder.glob("seeds/*.py"))


def covered(problem, work, compiled=0):
    seeds = derive(problem, work / problem.stem, "meta")
    for seed in seeds[:compiled]:
        compile_program(loading.load(str(seed)).trace())
    return True, f"{len(seeds)} schedules"


def reduced(source):
    """Each size from 32 up, outside the model's class, becomes about its square root. Odd ones stay odd."""
    tree = ast.parse(source)
    for node in (node for part in tree.body if not isinstance(part, ast.ClassDef) for node in ast.walk(part)):
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value >= 32:
            node.value = 2 ** math.ceil(math.log2(node.value) / 2) + 3 * (node.value % 2)
    return ast.unparse(tree)


def reduced_file(problem, work):
    work.mkdir(parents=True, exist_ok=True)
    (small := work / f"reduced_{problem.name}").write_text(reduced(problem.read_text()))
    return small


def right(problem, work):
    covered(problem, work)
    small = reduced_file(problem, work)
    seed = derive(small, work / small.stem, "cpu")[0]
    workload = find_contract(str(work / small.stem / "contract.py")).workload
    program = loading.load(str(seed)).trace()
    error = simulate_cases(workload, program, workload.shape, ["example"])
    error = max(error, simulate_cases(workload, program, workload.small_shapes[0]))
    return True, f"error {error / workload.tolerance:.2f} of the tolerance"


def timed_file(problem, work):
    return problem if chosen_device() == "cuda" else reduced_file(problem, work)


def compiled(problem, work):
    return covered(timed_file(problem, work), work, TRIED)


@torch.no_grad()
def faster(problem, work):
    problem, device = timed_file(problem, work), "cuda" if chosen_device() == "cuda" else "cpu"
    seeds, contract = derive(problem, work / problem.stem, "meta")[:TRIED], work / problem.stem / "contract.py"
    workload, original = find_contract(str(contract)).workload, Original.beside(contract)
    model, inputs = instantiate(problem, cake.bf16, device)
    tensors = arguments_of(original, model, inputs)
    programs = {seed.stem: Program(seed, original, model, {}) for seed in seeds}
    calls = {name: partial(program.launch, *tensors) for name, program in programs.items()}
    timings = measure({"eager": partial(model, *inputs), **calls}, repeats=5) if device == "cuda" else {}
    best = min(calls, key=lambda name: timings[name].gpu_us) if timings else seeds[0].stem
    if sum(map(workload.bytes_of, workload.tensors)) > LARGEST_CHECKED and workload.dimensions:
        few_rows = make_case(workload, "typical", workload.small_shapes[0], torch_gpu=device == "cuda")
        error = few_rows.run(programs[best].schedule, "gpu") / workload.tolerance
    else:
        error = error_of(workload, tensors, calls[best])
    del model, inputs, tensors, calls, programs
    torch.cuda.empty_cache()
    if not timings:
        return False, f"not timed; error {error:.2f} of the tolerance"
    ours, eager = timings[best].gpu_us, timings["eager"].gpu_us
    times = f"{ours:.1f} us against {eager:.1f} on {timings[best].card}, {eager / ours:.2f}x"
    return error <= 1 and ours < eager, f"{times}; error {error:.2f} of the tolerance"


def attempt(count, problem, work):
    try:
        return count(problem, work / problem.parent.name)
    except Exception as refusal:  # One problem must not end the count.
        return False, " ".join(str(refusal).split())[:240]


def time_each(problems, work, pool, seconds):
    """The pool compiles ahead, and one more process times. It is replaced after a failure, which may be the card's."""
    began, timer = time.monotonic(), ProcessPoolExecutor(1, SPAWN)
    timer.submit(int)
    for path, outcome in zip(problems, pool.map(partial(attempt, compiled, work=work), problems), strict=True):
        if time.monotonic() - began > seconds:
            break
        if outcome[0]:
            try:
                outcome = timer.submit(faster, path, work / path.parent.name).result()
            except Exception as fault:
                outcome = False, f"failed: {' '.join(str(fault).split())[:240]}"
                timer.shutdown()
                timer = ProcessPoolExecutor(1, SPAWN)
        yield outcome
    timer.shutdown()
    pool.shutdown(cancel_futures=True)


def main():
    counts = {"covered": covered, "right": right, "faster": faster}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("count", choices=counts)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only problems whose number N divides")
    parser.add_argument("--only", default="", metavar="TEXT", help="only problems with this in their name")
    parser.add_argument(
        "--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) - 2), metavar="N", help="processes"
    )
    parser.add_argument("--seconds", type=float, default=270, help="after which `faster` starts no more problems")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keep contracts and schedules here, for other counts")
    options = parser.parse_args()
    problems = sorted(options.checkout.glob("KernelBench/level[12]/*.py"), key=lambda path: (path.parent, number(path)))
    problems = [path for path in problems if number(path) % options.every == 0 and options.only in path.name]
    if not problems:
        parser.error(f"{options.checkout} has no such problem under KernelBench/level1 or level2")
    passed, total = Counter(), Counter()
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor(options.jobs, SPAWN) as pool:
        work = options.work or Path(temporary)
        if options.count == "faster":
            random.Random(0).shuffle(problems)
            outcomes = time_each(problems, work, pool, options.seconds)
        else:
            outcomes = pool.map(partial(attempt, counts[options.count], work=work), problems)
        for (good, detail), path in zip(outcomes, problems, strict=False):
            passed[path.parent.name] += good
            total[path.parent.name] += 1
            print(f"{path.parent.name}/{path.stem}: {'yes' if good else 'no'}, {detail}", flush=True)
    shares = ", ".join(f"{passed[level]} of {count} in {level}" for level, count in sorted(total.items()))
    print(
        f"{options.count}: {shares}"
        + f"; the first {total.total()} of {len(problems)}" * (total.total() < len(problems))
    )


def number(path):
    return int(path.name.partition("_")[0])


if __name__ == "__main__":
    main()
