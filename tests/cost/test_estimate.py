import json
import linecache
from dataclasses import replace

import pytest

import cake
from cake import Out, Tensor, bf16, f32, i32
from cake.cost import calibration, calibration_for, estimate
from cake.cost.model import launches, symbols_for
from cake.helpers.rows import Rows
from cake.kernels.gemm.hopper import matmul_nt
from cake.kernels.kda.decode import decode
from cake.measure.microbenchmarks import arithmetic, chase, shared_reads, stream
from cake.runtime.compiler import compile_program
from cake.runtime.ptxas import read_usage

N = cake.dims("N X")[0]
CAUSES = ["shallow pipeline", "bank conflicts", "exposed epilogue", "no multicast", "ragged last wave"]


@pytest.mark.parametrize("cause", CAUSES)
def test_it_names_the_cause_and_line_of_a_slowed_schedule(study, slowed, cause):
    shape, parameters, slow_shape, slow_parameters = study("slowed.py")["FAULTS"][cause]
    healthy = estimate(slowed.trace(shape, parameters=parameters))
    slow = estimate(slowed.trace(slow_shape, parameters=slow_parameters))
    first = slow.hints[0]
    assert first.cause == cause
    assert linecache.getline(first.where.file, first.where.line).rstrip().endswith(f"# blame: {cause}")
    assert slow.time_us > 1.1 * healthy.time_us
    assert all(hint.gain < first.gain / 2 for hint in healthy.hints if hint.cause == cause)


def test_counts_are_those_of_the_whole_product(slowed):
    counts = estimate(slowed.trace()).kernels[0].counts
    m, n, k = 4224, 4096, 2048
    assert counts["tensor_operations"] == pytest.approx(2 * m * n * k)
    assert counts["l2_bytes"] == pytest.approx(2 * k * (m * n / 256 + n * m / 128) + 2 * m * n)


def test_a_larger_problem_times_no_more_events(slowed):
    program, rates = slowed.trace(), calibration_for("sm_90a").rates

    def events(**shape):
        (launch,) = launches(program, symbols_for(program, shape, 132))
        return sum(len(agent.log) for agent in launch.run(rates).engine.agents)

    assert events(M=42240, K=40960) <= events(K=4096) + 3


def test_extrapolation_agrees_with_timing_every_event(slowed):
    program, rates = slowed.trace({"M": 8448}, parameters={"stages": 2}), calibration_for("sm_90a").rates
    (launch,) = launches(program, symbols_for(program, None, 132))
    short = launch.run(rates)
    launch.budget = 10**6
    whole = launch.run(rates)
    assert len(whole.engine.agents[0].log) > len(short.engine.agents[0].log)
    assert short.us == pytest.approx(whole.us, rel=0.02)


@pytest.mark.parametrize(
    ("schedule", "shape", "parameters", "resource"),
    [
        (arithmetic, {}, {"pipe": "alu", "teams": 3}, "alu"),
        (arithmetic, {}, {"pipe": "special", "teams": 3}, "special"),
        (arithmetic, {}, {"slots": 1}, "latency"),
        (shared_reads, {}, {"across": 1}, "shared memory"),
        (stream, {"R": 1 << 22}, {"stages": 8}, "DRAM"),
        (stream, {"R": 1 << 22}, {"stages": 1, "rows": 16}, "latency"),
    ],
)
def test_it_finds_the_limiting_resource(schedule, shape, parameters, resource):
    found = estimate(schedule.trace(shape, parameters=parameters))
    assert found.bottleneck == resource
    assert found.floor_us <= found.time_us


def test_a_load_that_the_next_trip_needs_is_waited_for():
    near, far = (estimate(chase.trace({"R": 8192}, parameters={"memory": kind})) for kind in ("shared", "global"))
    assert far.time_us > 4 * near.time_us


@cake.schedule(target="sm_90a")
def reads(out: Out[f32, 32], *, swizzle=0, pad=0, column=False):
    cake.grid(1)
    buffer = cake.shared(f32 if column else bf16, (32, 64), swizzle=swizzle, pad=pad)
    with cake.role("team", 1):
        value = buffer[cake.lane(), 0] if column else buffer.rows(0, 16).cols(0, 16).ldmatrix().regs[0]
        out[cake.lane()] = value.to(f32)


@pytest.mark.parametrize(
    ("parameters", "excess"),
    [({}, 4 * 7), ({"swizzle": 128}, 0), ({"pad": 8}, 0), ({"column": True}, 31), ({"column": True, "pad": 1}, 0)],
)
def test_bank_conflicts_are_counted(parameters, excess):
    assert estimate(reads.trace(parameters=parameters)).kernels[0].counts["bank_conflicts"] == excess


@cake.schedule(target="sm_90a", example={"N": 3})
def ragged(offsets: Tensor[i32, N], out: Out[f32, 128]):
    block = cake.grid(offsets.shape[0] - 1)
    with cake.role("team"):
        total = cake.var(0.5)
        for _ in cake.range(offsets[block], offsets[block + 1]):
            total.set(cake.exp2(total))
        out[cake.thread()] = total


def test_a_loop_on_data_is_a_stated_guess_unless_the_data_or_its_odds_are_given():
    program = ragged.trace()
    guessed, known = estimate(program), estimate(program, data={"offsets": [0, 10, 10010]})
    (assumption,) = guessed.assumptions
    assert "depends on data" in assumption and not known.assumptions
    assert known.time_us > 20 * guessed.time_us
    told = estimate(program, odds={int(assumption.split(":")[1]): 10000})
    assert told.time_us == pytest.approx(known.time_us, rel=0.02)


def test_rows_are_padded_as_a_benchmark_pads_them(cli):
    assert cli("estimate", "matmul", "--shape", "M=128,N=128,K=100", "--json").json["time_us"] > 0
    assert symbols_for(matmul_nt.trace(), {"K": 100}, 132)["a_stride0"] == 104


@pytest.mark.parametrize("held", [4, 8, 16])
def test_the_guess_of_registers_gives_the_occupancy_that_ptxas_does(held):
    program = decode.trace(dtypes=dict.fromkeys(("offsets", "slots", "pages")), parameters={"held": held, "warps": 8})
    (used,) = read_usage(compile_program(program).log).values()
    (launch,) = launches(program, symbols_for(program, None, 132))
    assert launch.occupancy == 65536 // (256 * used.registers)


def test_elementwise_temporaries_take_no_seats_and_a_second_load_comes_from_l1():
    @cake.schedule(target="sm_90a", example={"N": 4096})
    def differences(x: Tensor[bf16, "N", 2048], out: Out[bf16, "N", 2048]):
        rows = Rows(x.shape[0], lanes=64)
        with rows as row:
            cols = rows.span(2048, run=8)
            here = cols.load(x, row).to(f32)
            after = cols.load(x, at=lambda col: (row, col ^ 8)).to(f32)
            cols.store(out, ((here - after) * (here + after) * here).to(bf16), row)

    program = differences.trace()
    (used,) = read_usage(compile_program(program).log).values()
    (launch,) = launches(program, symbols_for(program, None, 132))
    assert launch.occupancy == pytest.approx(65536 // (64 * used.registers), rel=0.3)
    assert sum(size * each.in_l1 for each, size in launch.traffic.items()) == pytest.approx(2 * 4096 * 2048, rel=0.02)


def test_an_empty_grid_takes_no_time():
    assert estimate(ragged.trace(), {"N": 1}).time_us == 0


def test_a_wait_that_nothing_ends_is_reported():
    @cake.schedule(target="sm_90a")
    def stuck(out: Out[f32, 128]):
        cake.grid(1)
        never = cake.barrier("never")
        with cake.role("team"):
            never.wait(0)
            out[cake.thread()] = 1.0

    assert "nothing ends this wait" in estimate(stuck.trace()).assumptions[0]


def test_an_uncalibrated_target_gets_counts_and_classes_but_no_time(slowed, monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "SHIPPED", tmp_path)
    found = estimate(slowed.trace(parameters={"stages": 1}))
    document = found.to_json()
    assert document["time_us"] is document["floor_us"] is document["kernels"][0]["time_us"] is None
    assert document["bottleneck"] == "latency" and document["kernels"][0]["counts"]["tensor_operations"]
    assert [hint["gain_us"] for hint in document["hints"]] == [None] * len(found.hints) != []
    assert " us" not in str(found).split("\n\n")[0]


def test_the_users_calibration_comes_first(slowed, own_calibrations):
    shipped, before = calibration_for("sm_90a"), estimate(slowed.trace(), hints=False).time_us
    replace(shipped, rates=replace(shipped.rates, product=3 * shipped.rates.product)).save(
        own_calibrations / "sm_90a.json"
    )
    assert estimate(slowed.trace(), hints=False).time_us > 2 * before


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda document: document.update(version=2), "version 2"),
        (lambda document: document.update(target="sm_80"), "is for sm_80"),
        (lambda document: document["rates"].pop("alu"), "lacks `alu`"),
        (lambda document: document["rates"].update(alus=1), "unknown key `alus`"),
        (lambda document: document["rates"].update(alu=0), "positive number"),
        (lambda document: document["rates"].update(alu="2"), "positive number"),
        (lambda document: document.clear(), "not a calibration"),
    ],
)
def test_a_damaged_calibration_is_refused(cli, tmp_path, damage, complaint):
    document = calibration_for("sm_90a").to_json()
    damage(document)
    (tmp_path / "card.json").write_text(json.dumps(document))
    done = cli("estimate", "matmul", "--calibration", tmp_path / "card.json")
    assert done.status == 2 and complaint in done.err


def test_the_command_uses_the_example_shape_unless_given_another(cli):
    usual, deeper = (cli("estimate", "matmul", "--json", *more).json for more in ([], ["--shape", "K=8192"]))
    assert (usual["shape"]["K"], usual["bottleneck"]) == (4096, "tensor") and isinstance(usual["hints"], list)
    assert deeper["time_us"] == pytest.approx(2 * usual["time_us"], rel=0.1)
    assert "wait operands_empty" in cli("estimate", "matmul").out


@pytest.mark.parametrize(
    "wrong",
    [
        ["--shape", "Z=1"],
        ["--shape", "M=-1"],
        ["--shape", "M=1.5"],
        ["--odds", "x"],
        ["--odds", "3=-1"],
        ["--data", "z=[1]"],
        ["--data", "a=[1,2]"],
    ],
)
def test_wrong_usage_is_explained(cli, wrong):
    done = cli("estimate", "matmul", *wrong)
    assert done.status == 2 and done.err.startswith("cake: ")


def test_a_bound_is_followed_through_shared_memory():
    @cake.schedule(target="sm_90a", example={"N": 1})
    def told(trips: Tensor[i32, N], out: Out[f32, 128]):
        cake.grid(1)
        worker, clerk, note = cake.role("worker"), cake.role("clerk", 1), cake.shared(i32, 1)
        with clerk, cake.leader():
            note[0] = trips[0]
        cake.sync_block()
        with worker:
            total = cake.var(0.5)
            for _ in cake.range(note[0]):
                total.set(cake.exp2(total))
            out[cake.thread()] = total

    found = estimate(told.trace(), data={"trips": [1000]})
    assert not found.assumptions and found.kernels[0].counts["special_instructions"] == 4 * 1000


def test_it_tells_apart_epilogues_that_a_roofline_cannot(study):
    module = study("epilogues.py")
    found = {name: estimate(module["nearest"].trace(parameters={"epilogue": name})) for name in module["EPILOGUES"]}
    counts = [each.kernels[0].counts for each in found.values()]
    assert len({(count["tensor_operations"], count["dram_bytes"]) for count in counts}) == 1
    assert 1.03 * found["packed"].time_us < min(found["two_passes"].time_us, found["compare_and_select"].time_us)
    # The H100 took 845 and 853 us for these two.
    assert found["two_passes"].time_us == pytest.approx(found["compare_and_select"].time_us, rel=0.03)
    assert {each.hints[0].cause for each in found.values()} == {"exposed epilogue"}


@pytest.mark.parametrize("schedule", [["matmul-tcgen05"], ["matmul-mma", "--target", "sm_80"]])
def test_other_targets_products_and_copies_are_followed(cli, schedule):
    found = cli("estimate", *schedule, "--json").json
    assert found["time_us"] is None and not found["assumptions"]
    assert found["kernels"][0]["counts"]["tensor_operations"] == pytest.approx(2 * 4096**3, rel=0.01)


def test_a_guessed_trip_count_is_in_the_headline_until_data_settles_it(cli, tmp_path):
    (path := tmp_path / "sums.py").write_text(SUMS)
    guessed = cli("estimate", path).out.splitlines()[0]
    assert "a guess of" in guessed and "sums.py:11" in guessed and "--data lengths=" in guessed
    filled = cli("estimate", path, "--data", "lengths=4096", "--json").json
    listed = cli("estimate", path, "--data", f"lengths={[4096] * 132}", "--json").json
    assert filled == listed and not filled["guesses"]
    assert filled["time_us"] > 20 * cli("estimate", path, "--json").json["time_us"]
    assert "guess of" not in cli("estimate", path, "--odds", "11=4096").out

    (tmp_path / "contract.py").write_text(SUMS_CONTRACT)
    drawn = cli("estimate", path, "--json").json
    assert drawn["time_us"] == filled["time_us"] and "inputs `full` of `sums`" in drawn["assumptions"][0]
    assert cli("estimate", path, "--data", "lengths=64", "--json").json["time_us"] < filled["time_us"] / 20


SUMS = """
import cake
from cake import Out, Tensor, f32, i32


@cake.schedule(target="sm_90a", example={"B": 132, "S": 4096})
def sums(x: Tensor[f32, "B", "S", 128], lengths: Tensor[i32, "B"], out: Out[f32, "B", 128]):
    team, row = cake.role("team", warps=4), cake.grid(x.shape[0])
    with team:
        total = cake.zeros(f32, cake.blocked(1, 128))
        for at in cake.range(lengths[row]):
            total += x.load(total.layout, at=(row, at, 0))
        out.store(total, at=(row, 0))
"""
SUMS_CONTRACT = """
import cake
from cake import Out, Tensor, f32, i32

SUMS = cake.Workload(
    name="sums",
    arguments={"x": Tensor[f32, "B", "S", 128], "lengths": Tensor[i32, "B"], "out": Out[f32, "B", 128]},
    shape={"B": 1 << 20, "S": 1 << 20},
    small=[{"B": 2, "S": 2}],
    inputs={"full": lambda draw: {"x": draw.normal(draw.B, draw.S, 128), "lengths": draw.integers(1, draw.B) + draw.S}},
    reference=lambda x, lengths: x.sum(1),
    tolerance=1e-5,
)
"""


def test_trips_that_an_earlier_launch_works_out_are_counted():
    @cake.schedule(target="sm_90a")
    def plan(sizes: Tensor[i32, 2], count: Out[i32, 1]):
        cake.grid(1)
        with cake.role("team", warps=1), cake.leader():
            count[0] = sizes[0] * sizes[1]

    @cake.schedule(target="sm_90a")
    def work(count: Tensor[i32, 1], out: Out[f32, 128]):
        cake.grid(1)
        with cake.role("team", warps=4):
            value = cake.zeros(f32, cake.blocked(1, 128))
            for _ in cake.range(count[0]):
                value.set(cake.exp2(value))
            out.store(value, at=0)

    @cake.program(target="sm_90a")
    def planned(sizes: Tensor[i32, 2], out: Out[f32, 128]):
        count = cake.scratch(i32, (1,))
        plan(sizes, count)
        work(count, out)

    assert estimate(planned.trace()).guesses[0].tensors == ("sizes",)
    found = estimate(planned.trace(), data={"sizes": [30, 20]})
    assert not found.guesses and found.kernels[1].counts["special_instructions"] == 4 * 600


def test_every_spelling_of_a_load_one_trip_ahead_takes_one_time():
    @cake.schedule(target="sm_90a", example={"N": 256})
    def ahead(x: Tensor[f32, N, 4096], out: Out[f32, 128], *, spelling=0):
        cake.grid(1)
        with cake.role("team", warps=4):
            value, held = cake.zeros(f32, cake.blocked(1, 128)), cake.var(x[0, 0])
            for trip in cake.range(x.shape[0]):
                following = x[trip + 1, 0] if spelling < 2 else None
                now = cake.var(held) if spelling else held
                if spelling:
                    held.set(x[trip + 1, 0] if following is None else following)
                for _ in range(20):
                    value.set(cake.exp2(value * now))
                if not spelling:
                    held.set(following)
            out.store(value, at=0)

    found = [estimate(ahead.trace(parameters={"spelling": each})) for each in range(3)]
    assert [each.time_us for each in found] == pytest.approx([found[0].time_us] * 3, rel=0.02)
    assert not any("load a trip ahead" in hint.fix for each in found for hint in each.hints)


def test_gathers_wait_together_and_bytes_that_are_read_twice_cross_dram_once():
    @cake.schedule(target="sm_90a", example={"N": 1 << 20})
    def rows(x: Tensor[f32, N, 128], places: Tensor[i32, N], out: Out[f32, N, 128], *, reads=1, gathers=0):
        team, row = cake.role("team", warps=4), cake.grid(x.shape[0])
        with team:
            layout = cake.blocked(1, 128)
            parts = [x.load(layout, at=(row, 0)) for _ in range(reads)]
            parts += [x.load(layout, at=(places[row + 64 * each] + 1, 0)) for each in range(gathers)]
            out.store(sum(parts), at=(row, 0))

    once, twice = (estimate(rows.trace(parameters={"reads": reads})).kernels[0].counts for reads in (1, 2))
    assert twice["dram_bytes"] == pytest.approx(once["dram_bytes"]) and twice["l2_bytes"] > once["l2_bytes"]
    one, four = (estimate(rows.trace({"N": 1}, parameters={"gathers": count})).time_us for count in (1, 4))
    assert four < 1.2 * one


def test_dram_serves_a_stencil_once_and_blocks_in_other_branches_share_nothing():
    @cake.schedule(target="sm_90a", example={"N": 1 << 20})
    def rows(x: Tensor[f32, N, 128], out: Out[f32, 2, N, 128], *, opposite=False):
        team, layout = cake.role("team", warps=4), cake.blocked(1, 128, warps=4)
        half, row = cake.grid(2, x.shape[0] // 32) if opposite else (0, cake.grid(x.shape[0]))
        with team:
            if not opposite:
                out.store(sum(x.load(layout, at=(row + near, 0)) for near in range(3)), at=(0, row, 0))
                return
            for own in range(2):
                with cake.when(half == own):
                    for at in cake.range(32 * row, 32 * row + 32):
                        out.store(x.load(layout, at=(x.shape[0] - 1 - at if own else at, 0)), at=(own, at, 0))

    stencil, halves = (estimate(rows.trace(parameters={"opposite": each})).kernels[0].counts for each in (False, True))
    assert [each["dram_bytes"] / (512 << 20) for each in (stencil, halves)] == pytest.approx([2, 4], rel=0.02)
