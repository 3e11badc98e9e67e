"""Workspaces that share one GPU in rounds, over the stand-in driver. Python functions play the kernels."""

import ctypes
import shutil
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cake.evolve.agents import study, tools, workspace
from cake.evolve.evaluate import counting, measuring
from cake.evolve.evaluate.evaluator import Evaluator
from cake.evolve.learn.harness import Harness
from cake.evolve.records import Candidate, Measurement

SOURCE = """/* cake-launch
[[launch]]
kernel = "NAME"
grid = "cdiv(N, 256)"
threads = 256
arguments = ["x", "out", "N"]
*/
extern "C" __global__ void NAME(const float* x, float* out, int n) {
  out[threadIdx.x] = x[threadIdx.x];
}
"""


class InProcess:
    def submit(self, task):
        (done := Future()).set_result((task.prepare and task.prepare(), task.call())[1])
        return done


@pytest.fixture
def agents(fake, setup, monkeypatch):
    monkeypatch.setattr(measuring.timing, "_benches", {})
    monkeypatch.setattr(shutil, "copytree", lambda *_, **__: None)
    for module in (measuring.timing, counting):
        monkeypatch.setattr(module, "torch_has_gpu", lambda: False)
    factors = {"right": 4, "wrong": 3, "later": 4}
    fake.parameter_count |= dict.fromkeys(factors, 3)

    def on_launch(launch):
        if launch.name in factors:
            *addresses, n = launch.words
            x, out = (np.frombuffer((ctypes.c_float * n).from_address(at), np.float32) for at in addresses)
            out[:] = factors[launch.name] * x

    fake.on_launch = on_launch
    contract = replace(setup.contract, source=setup.contract.source.replace("1 << 20", "1024"))
    for name in "ab":
        workspace.create(Path(name), contract, Harness(), arm="cuda", budget=2, rounds=2)
    yield [workspace.open_run(Path(name)) for name in "ab"]
    measuring._bench.cache_clear()


def submit(run, name):
    return tools.submit(Evaluator(run, InProcess()), Candidate(SOURCE.replace("NAME", name)), gpu=False)


def test_a_round_returns_times_and_counters_and_opens_the_next(agents, ncu, cli, fake):
    a, b = agents
    assert (submit(a, "right").status, submit(b, "wrong").status) == ("passed", "passed")
    with pytest.raises(RuntimeError, match="this round's submissions are used"):
        submit(a, "later")
    ncu.report("right", [(16 * at, "LDG.E R2, [R2.64]") for at in range(8)], hot="LDG")
    Path("copy").mkdir()
    shutil.copy(a.folder / "run.sqlite", "copy")
    copy = workspace.open_run(Path("copy"))
    for _ in range(2):
        workspace.run_queues([copy, b], InProcess(), lambda _: None)
    workspace.merge(a, copy)
    assert a.setting("rounds_measured") == 1 and b.counters(1) is None
    status = cli("submit", "--status", "--workspace", "a")
    assert "Submission 1: right, by Nsight Compute" in status.out and "candidate.cu:9" in status.out
    (first,) = cli("submit", "--status", "--workspace", "a", "--json").json["candidates"]
    assert first["time_us"] and first["counters"]["totals"]["right"]["DRAM bytes"] == 1024

    (ncu.folder / "raw.csv").unlink()
    submit(a, "later")
    workspace.run_queues([a, b], InProcess(), lambda _: None)
    assert a.entry(2).status == "measured" and "ERR_NVGPUCTRPERM" in a.counters(2)["text"]
    arm = study.compare([a, b])["arms"]["cuda"]
    assert (arm["on_gpu"], arm["wrong"], arm["share_wrong_or_failed"]) == (3, 1, 1 / 3)

    launched = []
    fake.on_launch = lambda launch: launched.append(launch.name)
    counting.launch(a.setup, measuring.Survivor(a.entry(1).candidate.source, []))
    assert launched.count("right") == 1


def test_on_another_kind_of_card_the_leaders_are_timed_again(agents):
    run, said = agents[0], []
    first = submit(run, "right")
    for purpose in ("search", "confirm"):
        run.measured(purpose, {first.id: Measurement("measured", time_us=1e-3, card="a faster card")})
    run.set("rounds_measured", 1)
    submit(run, "later")
    Evaluator(run, InProcess(), said.append).measure([run.entry(2)])
    first, later = run.entries()
    assert first.latest.card == later.latest.card != "a faster card" and first.confirmation is None
    assert first.elsewhere == {"a faster card": 1e-3} and "timed on a faster card before" in said[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("arm", ["ir", "cuda"])
def test_the_studys_contract_opens_in_both_arms_with_no_seed(cli, tmp_path, arm):
    contract = Path(__file__).parents[2] / "benchmarks/clean_starts/int4_linear.py"
    made = cli("workspace", contract, tmp_path / arm, "--arm", arm, "--budget", 9, "--rounds", 3, "--json").json
    assert "seed.py" not in made["files"] and "3 equal rounds" in (tmp_path / arm / "AGENTS.md").read_text()
