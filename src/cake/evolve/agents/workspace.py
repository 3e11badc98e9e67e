"""A folder in which an outside coding agent works on one contract, with no solution in reach."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import shutil
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cake
from cake.evolve import loop
from cake.evolve.agents import briefing, tools
from cake.evolve.best import write_best
from cake.evolve.contracts import Contract
from cake.evolve.evaluate import similarity
from cake.evolve.evaluate.evaluator import Evaluator
from cake.evolve.evaluate.workers import Pool
from cake.evolve.floor import floor_of
from cake.evolve.learn.harness import Harness
from cake.evolve.modules import imported_modules, neighbours, write_file
from cake.evolve.records import Arm, Candidate
from cake.evolve.session import best_seed
from cake.evolve.store import FILE, HOME, Run
from cake.targets import target_named

INSTALL = f"{HOME}/install"
LEFT_OUT = ("kernels", "conformance", "__pycache__")
_LAUNCHER = """#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd)
CAKE_WORKSPACE="$here" PYTHONPATH="$here/{install}" exec "${{CAKE_PYTHON:-{python}}}" -P -m cake "$@"
"""


def open_run(folder: Path) -> Run:
    """Of a workspace, of the workspace that the folder is in, or of a run's own folder."""
    for place in (folder, *(each / HOME for each in (folder, *folder.resolve().parents) if folder.is_dir())):
        if (place / FILE).is_file():
            return Run(place)
    raise ValueError(f"{folder} is not a workspace or a run: make one with `cake workspace WORKLOAD DIR`")


def require_empty(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty: a workspace needs a new folder")


def create(
    folder: Path,
    contract: Contract,
    harness: Harness,
    *,
    arm: Arm,
    budget: int,
    rounds: int | None = None,
    commands: Collection[str] = (),
    tell: Callable[[str], None] = lambda _: None,
) -> list[str]:
    """Write the workspace, and give the names of what the agent may read."""
    if Path(contract.file).parent != (folder / HOME).resolve() or (folder / HOME / FILE).exists():
        require_empty(folder)
    if rounds and rounds > budget:
        raise ValueError(f"{budget} submissions are too few for {rounds} rounds")
    workload = contract.workload
    seed = workload.seed if arm == "ir" and "seed" in workload.readable else None
    if loop.seeds_in(seed, contract):
        seed = best_seed(contract, tell)
    needed = [name for name in imported_modules(contract.source) if name.startswith("cake.kernels")]
    if needed and not seed:
        raise ValueError(f"`{contract.name}` cannot be started clean: its contract imports {needed[0]}")
    run = loop.start(folder / HOME, contract, harness, seed=seed, arm=arm, budget={"candidates": budget}, rounds=rounds)
    files, purposes = briefing.documents(run), dict(briefing.PURPOSES)
    if seed:
        source, entry = (run.setting("seed")[key] for key in ("source", "entry"))
        files["seed.py"] = source + f'\n__all__ = ["{entry}"]\n' * bool(entry)
        purposes["seed.py"] = "a schedule to start from"
        for name, source in run.setup.modules.items():
            files[f"{name}.py"], purposes[f"{name}.py"] = source, "a module that it imports, which is not to be edited"
    files["AGENTS.md"] = briefing.render(
        "instructions.md",
        workload=workload,
        card=target_named(workload.target).card,
        purposes={name: purpose for name, purpose in purposes.items() if name in files},
        arm=arm,
        budget=budget,
        rounds=rounds,
        clean=not seed,
        floor=floor_of(workload),
        use=workload.describe_use(".", f"{HOME}/best.py") if arm == "ir" else f"It is {HOME}/best.cu.",
        commands=commands,
    )
    server = {"mcpServers": {"cake": {"command": "./cake", "args": ["mcp"]}}}
    launcher = _LAUNCHER.format(install=INSTALL, python=re.sub(r'(["$`\\}])', r"\\\1", sys.executable))
    for name, text in {**files, ".mcp.json": json.dumps(server, indent=2) + "\n", "cake": launcher}.items():
        write_file(folder / name, text)
    (folder / "cake").chmod(0o755)
    left_out = shutil.ignore_patterns(*LEFT_OUT[2 if seed else 0 :])
    shutil.copytree(Path(cake.__file__).parent, folder / INSTALL / "cake", ignore=left_out)
    run.set("given", {"files": sorted(files), "install": _digest(folder / INSTALL)})
    return sorted(files)


def _digest(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return hashlib.sha256(b"".join(bytes(path.relative_to(folder)) + path.read_bytes() for path in files)).hexdigest()


def candidate_from(run: Run, reference: str, note: str = "", parent: int | None = None) -> Candidate:
    """`file.py[:name]` or `file.cu`. Its parent is the last submission, unless one is named."""
    file, _, entry = reference.rpartition(":") if ".py:" in reference else (reference, "", "")
    suffix = ".py" if run.setup.arm == "ir" else ".cu"
    if not file.endswith(suffix):
        raise ValueError(f"this workspace takes a {suffix} file, not {file!r}")
    source = Path(file).read_text("utf-8-sig")
    for name, text in neighbours(source, Path(file).parent).items():
        if run.setup.modules.get(name, text) != text:
            raise ValueError(f"{name}.py has changed, and only {file} is submitted: move your changes into {file}")
    return Candidate(source, entry, parent=parent or len(run) or None, note=note)


def run_queues(runs: Sequence[Run], pool: Pool, tell: Callable[[str], None]) -> None:
    """Everything that waits in these runs, on one GPU worker. Compiling overlaps the worker's start."""
    with contextlib.ExitStack() as held:
        evaluators = [Evaluator(run, pool, tell) for run in sorted(runs, key=lambda run: run.setup.contract.name)]
        waiting, compiling = [], []
        for evaluator in evaluators:
            held.enter_context(evaluator.run.exclusive(wait=True))
            evaluator.run.forget_losses()
            evaluator.screen()
            entries = evaluator.run.entries()
            if any(entry.valid and not entry.confirmation for entry in entries):
                waiting.append(evaluator)
                compiling += evaluator.precompile([entry for entry in entries if entry.valid])
        for started in [*(first.warm_up() for first in waiting[:1]), *compiling]:
            started.result()
        for evaluator in waiting:
            tell(f"{evaluator.run.folder}:")
            tools.evaluate_queue(evaluator)
            write_best(evaluator.run)
        for run in runs:
            # A second visit with nothing new is no round.
            if len(run) > run.setting("queued", 0):
                run.set("queued", len(run))
                run.set("rounds_measured", run.setting("rounds_measured", 0) + 1)


def merge(run: Run, copy: Run) -> int:
    """Take the measurements from a copy of the run that went to a GPU, while submissions went on here."""
    tasks = {
        (replace(each.contract, inputs=Path(each.contract.inputs).name), each.arm) for each in (run.setup, copy.setup)
    }
    if len(tasks) > 1:
        raise ValueError(f"{copy.folder} has another contract or arm than {run.folder}")
    taken = 0
    with run.exclusive(wait=True):
        for theirs in copy.entries():
            id = run.find(theirs.candidate)
            ours = run.entry(id) if id else None
            findings = tuple(each for each in theirs.findings if each.stage == "gpu")
            for purpose, field in (("search", "measurement"), ("confirm", "confirmation")):
                found, own = getattr(theirs, field), getattr(ours, field, None)
                if ours and found and (not own or found.card not in ("", own.card)):
                    new = tuple(each for each in findings if each not in run.entry(ours.id).findings)
                    run.measured(purpose, {ours.id: replace(found, findings=new)})
                    taken += 1
            if ours and (counters := copy.counters(theirs.id)):
                run.set_counters(ours.id, counters)
        for name in ("queued", "rounds_measured"):
            run.set(name, max(run.setting(name, 0), copy.setting(name, 0)))
        write_best(run)
    return taken


def audit(folder: Path, contract: Contract, log: str | None) -> dict[str, Any]:
    """What can be checked afterwards. `log` is the agent's own record of its commands and file reads, in any format."""
    run = open_run(folder)
    root, given, prints = run.folder.resolve().parent, run.setting("given", {}), similarity.library_fingerprints()
    traced = [entry for entry in run.entries() if run.setup.arm == "ir" and entry.family]
    share, original = max((similarity.closest(entry.candidate.source, prints) for entry in traced), default=(0, ""))
    checks = {
        "install_unchanged": _digest(root / INSTALL) == given.get("install"),
        "contract_unchanged": run.setup.contract.source == contract.source,
        "no_near_copy": run.setup.forbidden is None or share < similarity.COPIED_SHARE,
    }
    outside = None if log is None else sorted(set(_paths_outside(log, root)))
    report = {
        "clean": all(checks.values()) and not outside,
        **checks,
        "closest_to_library": {"share": round(share, 3), "function": original or None},
        "given": given.get("files", []),
        "paths_outside": outside,
    }
    run.set("audit", report)
    return report


def _paths_outside(log: str, root: Path) -> list[str]:
    """Names of things that exist, outside the workspace or in its hidden folder."""
    found = []
    for word in set(re.findall(r"[\w.~+@/-]*/[\w.+@/-]*", log.replace("\\n", " "))):
        with contextlib.suppress(OSError, RuntimeError):
            path = (root / Path(word).expanduser()).resolve()
            inside = path.is_relative_to(root) and not path.is_relative_to(root / HOME)
            if path.exists() and not inside and word.strip("/.") and not path.is_relative_to("/dev"):
                found.append(str(path))
    return found
