import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import cake
from cake import kernels
from cake.cli import run
from cake.conformance import all_examples
from cake.conformance.functions import function_checks
from cake.dispatch import catalog
from cake.ir.program import instructions
from cake.runtime.compiler import compile_program
from cake.targets import TARGETS
from cake.verify import check

DOCS = Path(__file__).parents[2] / "docs"
SCHEDULES = catalog.schedules()
OPCODES = {"Wgmma": "[HQ]GMMA", "Mma": "[HQ]MMA", "TensorMma": "UTC[HQ]MMA"}


def on(name, target, usual):
    """A `-batch` program launches the kernels of the one that it is named after, and both delta rules share theirs."""
    is_usual = target == usual and (not name.endswith("-batch") or name == "kda-backward-batch")
    return pytest.param(name, target, marks=[] if is_usual else pytest.mark.exhaustive)


def tensor_instructions(program):
    return {type(found).__name__ for kernel in program.kernels for found in instructions(kernel.body)} & set(OPCODES)


@pytest.mark.parametrize(
    ("name", "target"),
    [on(name, target, each.targets[0]) for name, each in SCHEDULES.items() for target in each.targets],
)
@pytest.mark.sweep(every=4)
def test_every_schedule_compiles_for_each_of_its_targets(name, target):
    program = SCHEDULES[name].trace(target=target)
    compiled = compile_program(program)
    assert compiled.cubin
    for instruction in tensor_instructions(program):
        assert re.search(rf"\s{OPCODES[instruction]}", compiled.sass)


@pytest.mark.parametrize(
    ("target", "function"),
    [
        pytest.param(name, function, marks=[] if name == "sm_86" else pytest.mark.exhaustive)
        for name, target in TARGETS.items()
        for function in function_checks(target)
    ],
)
@pytest.mark.sweep(every=2)
def test_every_function_has_a_right_route_on_every_target(target, function, monkeypatch):
    monkeypatch.setenv("CAKE_DEVICE", "sim")
    monkeypatch.setenv("CAKE_TARGET", target)
    function_checks(TARGETS[target])[function]()


def test_the_checks_cover_every_function():
    assert set(function_checks(TARGETS["sm_90a"])) >= {*kernels.__all__} - {
        "patch_kimi_linear",
        "register_attention",
        "flash_kda_fwd",
        "scaled_dot_product_attention",
    }


@pytest.mark.parametrize("family", ["matmul", "kmeans-assign"])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_generation_has_its_own_tensor_instructions(family, target):
    own = "Wgmma" if "wgmma" in target.features else "TensorMma" if "tcgen05" in target.features else "Mma"
    routes = [each for name, each in SCHEDULES.items() if name.startswith(family) and target.name in each.targets]
    # A second search of a few points takes `mma.sync` on every target.
    beside = {"Mma"} if family == "kmeans-assign" else set()
    assert any({own} <= tensor_instructions(each.trace(target=target.name)) <= {own, *beside} for each in routes)


def test_an_instruction_that_the_target_lacks_is_a_located_error_with_an_alternative():
    hopper = SCHEDULES["matmul"]
    found = {each.message: each for each in check(hopper.trace(target="sm_80")).diagnostics}
    where = found["sm_80 has no wgmma"].where
    assert "cake.wgmma(" in Path(where.file).read_text().splitlines()[where.line - 1]
    assert "cake.mma" in found["sm_80 has no wgmma"].fix
    assert "copy_async" in found["sm_80 has no tma"].fix


def test_nothing_steps_down_to_another_architecture(monkeypatch):
    monkeypatch.setenv("CAKE_DEVICE", "sim")
    monkeypatch.setenv("CAKE_TARGET", "sm_100a")
    with pytest.raises(ValueError, match="written for sm_90a"):
        SCHEDULES["matmul"](*(np.ones((8, 8), np.float16) for _ in range(3)))


def test_fp8_conversions_are_refused_on_ampere():
    @cake.schedule(target="sm_80")
    def narrow(x: cake.Tensor[cake.f32, 32], out: cake.Out[cake.e4m3, 32]):
        cake.grid(1)
        with cake.role("team", 1):
            out[cake.lane()] = x[cake.lane()].to(cake.e4m3)

    assert [found.message for found in check(narrow.trace()).diagnostics] == ["sm_80 has no fp8"]


@pytest.mark.exhaustive
def test_ampere_compiles_every_example_that_it_admits(monkeypatch):
    monkeypatch.setenv("CAKE_DEVICE", "sim")
    monkeypatch.setenv("CAKE_TARGET", "sm_80")
    admitted = [example for example in all_examples() if example.fits(TARGETS["sm_80"])]
    assert len(admitted) > 30
    assert all(compile_program(example.program()).cubin for example in admitted)


@pytest.mark.exhaustive
def test_conform_says_when_it_only_simulated(monkeypatch, capsys):
    monkeypatch.setenv("CAKE_DEVICE", "sim")
    monkeypatch.setenv("CAKE_TARGET", "sm_100a")
    assert run(["conform", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["target"], record["card"], record["failed"]) == ("sm_100a", None, {})
    assert any(name.startswith("tensor_memory") for name in record["passed"]["examples"])


def support_table():
    """What the tests above cover, beside the records that `cake conform --json` made on real cards."""
    rows = [
        "| target | typical card | schedules proved and compiled | functions simulated | run on hardware |",
        "|---|---|---|---|---|",
    ]
    for name, target in TARGETS.items():
        path, ran = DOCS / "hardware" / f"{name}.json", "nothing"
        if path.exists():
            record = json.loads(path.read_text())
            passed = " and ".join(f"{len(names)} {kind}" for kind, names in record["passed"].items())
            ran = f"{record['card']}: {passed} pass, {len(record['failed'])} fail"
        count = sum(name in each.targets for each in SCHEDULES.values())
        rows.append(f"| `{name}` | {target.card} | {count} | {len(function_checks(target))} | {ran} |")
    return "\n".join(rows)


def test_the_support_table_is_current():
    page = DOCS / "targets.md"
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(re.sub(r"\| target \|.*?(?=\n\n)", support_table(), page.read_text(), count=1, flags=re.S))
    assert support_table() in page.read_text(), "run this test with UPDATE_DOCS=1"
