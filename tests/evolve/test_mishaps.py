"""What goes wrong around a run: neighbours with one name, killed workers, edits, damage, time limits, weak proofs."""

import functools
import importlib
import json
import os
import runpy
import sqlite3
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import cake
from cake.dispatch import catalog, loading
from cake.evolve import loop
from cake.evolve.agents import workspace
from cake.evolve.best import write_best
from cake.evolve.contracts import find_contract, read_seed
from cake.evolve.evaluate import peaks, screening
from cake.evolve.evaluate.evaluator import Evaluator, describe_outcome, outcome
from cake.evolve.evaluate.tracing_child import IMPORTABLE
from cake.evolve.evaluate.workers import LocalPool, Task, perform
from cake.evolve.generalize import tuning
from cake.evolve.inlining import inlined
from cake.evolve.learn.harness import Change, Harness, Versions
from cake.evolve.modules import imported_modules
from cake.evolve.proposers import Search
from cake.evolve.records import LOST, OPEN, Candidate, Finding, Measurement, Refusal, Screening
from cake.evolve.store import FILE, Run, winner
from cake.ir.serialize import fingerprint
from cake.measure.lock import gpu_lock
from cake.verify import Report

QUICKLY = ("--domain", "N=64:2048", "--drawn", 2, "--unseen", 1, "--routes", 1)


def passed(run, source, estimate_us=10, **others):
    id = run.add(Candidate(source))
    run.screened(id, Screening(entry_point="f", estimate_us=estimate_us, **others))
    return id


def with_helper(folder, seed, factor, *, module="helper", lazily=False):
    path = Path(folder, *module.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"def scaled(values): return {factor} * values")
    source = seed.replace("4.0 * values", "scaled(values)").replace("def times_four", f"def of_{Path(folder).name}")
    before = "    team = " if lazily else "import cake\n"
    Path(folder, "best.py").write_text(
        source.replace(before, f"{'    ' * lazily}from {module} import scaled\n{before}")
    )


@pytest.mark.parametrize("how", [{}, {"module": "parts.helper"}, {"lazily": True}], ids=str)
def test_each_schedule_gets_its_own_neighbour(cli, contract_file, seed, how):
    with_helper("a", seed, 4.0, **how)
    with_helper("b", seed, 3.0, **how)
    (dropped,) = cli("generalize", contract_file, "a/best.py", "b/best.py", *QUICKLY, "--json").json["dropped"]
    assert dropped.startswith("of_b(") and "wrong-values" in dropped


def test_a_workspace_has_its_seeds_neighbours_and_notices_a_change_to_them(cli, contract_file, seed):
    with_helper("a", seed, 4.0, module="parts.helper")
    contract_file.write_text(contract_file.read_text().replace('"seed.py"', '"a/best.py", readable=["seed"]'))
    assert cli("workspace", contract_file, "desk").status == 0
    assert subprocess.run(["./cake", "check", "seed.py", "--no-compile"], cwd="desk").returncode == 0
    run = workspace.open_run(Path("desk"))
    assert screening.screen(run.setup, workspace.candidate_from(run, "desk/seed.py")).status == "passed"
    Path("desk/parts/helper.py").write_text("def scaled(values): return values")
    with pytest.raises(ValueError, match=r"helper\.py has changed"):
        workspace.candidate_from(run, "desk/seed.py")


SEEDS = {workload.seed for workload in catalog.workloads().values()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in SEEDS)) for name in catalog.schedules()]
)
@pytest.mark.sweep(every=3)
def test_a_library_seed_is_one_file_that_imports_only_public_names(tmp_path, name):
    (candidate, _), original = read_seed(name), catalog.schedule_named(name)
    homes = {home for home in imported_modules(candidate.source) if not home.startswith("cake.helpers")}
    assert [home for home in homes if home.startswith("cake.") or home.partition(".")[0] not in IMPORTABLE] == []
    (tmp_path / "best.py").write_text(candidate.source)
    copy = runpy.run_path(str(tmp_path / "best.py"))[candidate.entry]
    copy.name = original.name
    assert fingerprint(copy.trace()) == fingerprint(original.trace())


def test_inlining_keeps_apart_names_that_modules_share(tmp_path, monkeypatch):
    sources = {
        "first": "WIDTH = 2\nTABLE = {}\nTABLE['a'] = WIDTH\nUNUSED = 0\ndef sum(x, WIDTH=WIDTH): return x + WIDTH\n",
        "second": "from cake.kernels.first import TABLE as KEPT, sum as plus\nfrom cake.kernels import first\n"
        "WIDTH = 30\ndef f(TABLE=400): return [plus(WIDTH), first.WIDTH, KEPT, TABLE, sum(n for n in (1, WIDTH))]\n",
    }
    monkeypatch.setattr(cake.kernels, "__path__", [*cake.kernels.__path__, str(tmp_path)])
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    source, entry = inlined(importlib.import_module("cake.kernels.second"), "f")
    exec(source, names := {})
    assert names[entry]() == [32, 2, {"a": 2}, 400, 31] and "UNUSED" not in source and "import" not in source


def test_a_run_freezes_the_present_target_and_starts_from_a_route_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CAKE_TARGET", "sm_86")
    loop.start(tmp_path, find_contract("matmul"), Harness(), seed=catalog.workload_named("matmul").seed)
    monkeypatch.delenv("CAKE_TARGET")
    run = Run(tmp_path)
    passed(run, run.setting("seed")["source"])
    seed = loading.load(f"{write_best(run)}:{run.setting('seed')['entry']}")
    assert run.setup.contract.workload.target == "sm_86" and "sm_86" in seed.targets


def test_operations_may_be_a_number(setup):
    workload = replace(setup.contract.workload, operations=10**12)
    assert 500 < peaks.shortest_time(workload, 132) < 1300
    with pytest.raises(ValueError, match="a number, or a function"):
        replace(workload, operations="2 * N")


def test_a_task_whose_worker_is_killed_once_is_tried_again(tmp_path):
    once = f"import os\nif not os.path.exists({str(tmp_path / 'x')!r}): os.mkdir({str(tmp_path / 'x')!r}); os.abort()"
    assert perform(Task("cpu", functools.partial(exec, once.replace("os.abort()", "os._exit(9)"), {}), 60)) is None


def test_a_resumed_run_tries_again_what_was_lost(new_run):
    run = new_run()
    run.screened(run.add(Candidate("a")), Screening("refused", [Finding("simulate", LOST, "")]))
    run.measured("search", {passed(run, "b"): Measurement("failed", (Finding("gpu", LOST, ""),))})
    run.measured("search", {passed(run, "c"): Measurement("failed", (Finding("gpu", "fault", ""),))})
    run.forget_losses()
    assert [(each.status, len(each.findings)) for each in run.entries()] == [
        ("proposed", 0),
        ("passed", 0),
        ("failed", 1),
    ]


def test_an_edited_winner_survives(cli, new_run):
    run = new_run(budget={"candidates": 9})
    passed(run, "first", 9)
    write_best(run)
    passed(run, "second", 8)
    assert write_best(run).read_text().startswith("second")
    Path("run/best.py").write_text("mine")
    done = cli("submit", "--status", "--workspace", "run", "--json")
    assert Path("run/best.py").read_text() == "mine" and "best.py was edited" in done.err
    assert Path(done.json["best"]["file"]).read_text().startswith("second")


def test_a_run_stops_on_time_and_leaves_unfinished_work_to_a_resume(new_run):
    Path("seed.py").write_text("while True: pass")
    run, pool, began = new_run(), LocalPool(1), time.monotonic()
    stopped = loop.evolve(Evaluator(run, pool), Search(), loop.Budget(seconds=0.3), gpu=False)
    pool.close()
    assert "0.3 seconds" in stopped and run.entry(1).status == "proposed"
    assert time.monotonic() - began < 25  # The tracer's own limit would have ended it after 30 s.


def test_any_zeroed_page_of_a_run_is_named_or_harmless(cli, new_run):
    run = new_run()
    passed(run, "# a long source\n" * 900, findings=[Finding("verify", "hint", "text", "hint")])
    whole, wanted, named = (run.folder / FILE).read_bytes(), run.entries(), 0
    for at in range(0, len(whole), 4096):
        Path(f"{at}").mkdir()
        Path(f"{at}", FILE).write_bytes(whole[:at] + bytes(4096) + whole[at + 4096 :])
        try:
            assert Run(Path(f"{at}")).entries() == wanted
        except ValueError as problem:
            assert f"{at}/{FILE} is damaged" in str(problem)
            named += 1
    assert named >= 10


def test_a_failed_write_names_the_file_and_the_cause(new_run):
    run = new_run()
    passed(run, "first")
    Path("run/best.py.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*run/best\.py"):
        write_best(run)
    run._db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(OSError, match=r"run\.sqlite.*disk is full"):
        run.add(Candidate("x" * 99999))
    assert sqlite3.connect(run.folder / FILE).execute("SELECT COUNT(*) FROM candidates").fetchone() == (1,)


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        ("calibration", {"terms": [{"when": {}}]}, "lacks the key 'factor'"),
        ("tactic", {}, "advice"),
        ("rule", "(", "("),
    ],
)
def test_a_damaged_learned_file_is_named_before_any_candidate_is_blamed(cli, contract_file, kind, body, cause):
    Versions().commit((Change(kind, "broken", body),))
    done = cli("evolve", contract_file)
    assert done.status == 2 and f"1.json cannot be read: the {kind} `broken`" in done.err and cause in done.err


def test_an_incomplete_proof_wins_only_if_allowed_or_alone(new_run):
    run = new_run()
    passed(run, "fast", 1, verdict="incomplete", findings=[Finding("verify", OPEN, "who writes `out`", "warning")])
    assert "verdict: incomplete\n  open: who writes `out`" in describe_outcome(outcome(run))
    passed(run, "slow", 9, verdict="proved")
    run.measured("confirm", {1: Measurement("measured", time_us=1)})
    assert outcome(run)["best"]["verdict"] == "proved"
    run.set("allow_incomplete", True)
    assert winner(run.entries()).id == 1


@pytest.mark.parametrize(
    ("unproved", "options", "verdicts"),
    [
        (["4"], [], ["proved"]),
        (["4"], ["--allow-incomplete"], ["incomplete", "proved"]),
        (["1"], [], ["incomplete", "proved"]),
    ],
)
def test_verdicts_bind_a_table_and_its_export(cli, contract_file, seed, monkeypatch, unproved, options, verdicts):
    """Four warps are much faster than the fallback's one."""

    def check(program):
        is_open = dict(program.parameters)["warps"] in unproved
        return Report("incomplete", not_analyzed=("a loop",)) if is_open else Report("proved")

    monkeypatch.setattr(tuning, "check", check)
    monkeypatch.setattr("cake.export.bundle.check", check)
    op = 'OP = cake.Op(contract=TIMES_FOUR, schedules=[times_four], domain={"N": (1 << 20, 1 << 21)}, tables=".")'
    Path("op.py").write_text(
        f"{contract_file.read_text()}{seed.replace('1, 4, 64', '1, 4').replace('run=cake.tune(1, 4)', 'run=1')}\n{op}"
    )
    tuned = cli("generalize", "op.py", "--drawn", 2, "--unseen", 1, *options, "--json").json
    assert sorted(each["verdict"] for each in tuned["verdicts"]) == verdicts
    if options:
        exported = cli("export", "op.py", "-o", "out", "--json").json
        assert [each["verdict"] for each in exported["variants"]] == ["proved"] and len(exported["dropped"]) == 1


def test_a_grid_that_skips_most_of_the_timed_shape_is_refused(setup, seed):
    short = seed.replace("cake.grid(cake.cdiv(x.shape[0], 32 * warps * run))", "cake.grid(132)")
    setup = replace(setup, contract=replace(setup.contract, shape=(("N", 1 << 22),)))
    assert screening.screen(setup, Candidate(short)).status == "refused"
    Path("short.py").write_text(short)
    found = cake.cost.estimate(loading.load("short.py").trace({"N": 1 << 22}))
    with pytest.raises(Refusal, match="impossible-time"):
        peaks.require_possible_estimate(found, setup.contract.workload)


def test_the_gpu_lock_nests_and_keeps_other_processes_out(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    path = json.dumps(str(tmp_path / f"cake-{os.getuid()}-gpu-0.lock"))
    take = [sys.executable, "-S", "-c", f"import fcntl; fcntl.flock(open({path}), fcntl.LOCK_EX | fcntl.LOCK_NB)"]
    with gpu_lock():
        with gpu_lock():
            pass
        assert subprocess.run(take, capture_output=True).returncode == 1
    assert subprocess.run(take).returncode == 0
