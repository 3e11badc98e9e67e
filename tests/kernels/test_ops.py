"""What every op of the library gets, from its record alone."""

import inspect

import pytest

from cake import kernels
from cake.dispatch import catalog
from cake.runtime import arrays
from cake.verify import check
from cake.verify.render import render_report

OPS = catalog.ops()
TABLED = {name: op.on("sm_90a") for name, op in OPS.items() if op.tables}
_USUAL = {op.function: name for name, op in reversed(OPS.items())}
ONE_OP_A_FUNCTION = [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in _USUAL.values())) for name in OPS]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sample(op, device):
    """The keyword arguments of a small call of the op's function."""
    torch = pytest.importorskip("torch")
    shape, like = op.contract.small_shapes[0], torch.empty(0, device=device)
    drawn = op.contract.draw(next(iter(op.contract.inputs)), shape, 0)
    return op.keywords(
        **{name: arrays.convert(each, like) for name, each in drawn.items()}, **op.contract.scalars(shape)
    )


@pytest.mark.parametrize("name", TABLED)
def test_a_shipped_table_was_measured_on_the_present_schedules(name):
    family = TABLED[name]
    assert family.table.evidence["fingerprint"] == family.fingerprint(family.table), f"run `cake generalize {name}`"


@pytest.mark.parametrize(
    ("name", "route"), [(name, route) for name, family in TABLED.items() for route in family.table.routes], ids=str
)
def test_every_shipped_route_is_proved(name, route):
    report = check(TABLED[name].schedule(route).trace(target="sm_90a"))
    assert report.verdict == "proved", render_report(report)


@pytest.mark.parametrize("name", [each for each in ONE_OP_A_FUNCTION if OPS[each.values[0]].contract.seed])
@pytest.mark.sweep(every=3)
def test_every_workload_opens_a_workspace(name, cli, tmp_path):
    assert cli("workspace", name, tmp_path / "workspace").status == 0
    assert name in (tmp_path / "workspace/AGENTS.md").read_text()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ONE_OP_A_FUNCTION)
@pytest.mark.sweep(every=3)
def test_a_function_compiles_whole(name, device):
    torch = pytest.importorskip("torch")
    given, function = sample(OPS[name], device), getattr(kernels, OPS[name].function)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda: function(**given), fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    torch.testing.assert_close(compiled(), function(**given))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_a_function_replays_in_a_cuda_graph(name):
    torch = pytest.importorskip("torch")
    given, function = sample(OPS[name], "cuda"), getattr(kernels, OPS[name].function)
    wanted, graph = function(**given), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = function(**given)
    graph.replay()
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.exhaustive), DEVICES[1]])
@pytest.mark.parametrize("name", OPS)
def test_an_operator_passes_opcheck(name, device):
    torch = pytest.importorskip("torch")
    from cake import torch_ops

    operator, given = getattr(torch_ops, OPS[name].function), sample(OPS[name], device)
    if not (schema := operator._opoverload._schema).returns:
        assert not any(each.has_default_value() for each in schema.arguments)
        bound = inspect.signature(getattr(kernels, OPS[name].function)).bind(**given, out=torch.zeros_like(given["v"]))
        bound.apply_defaults()
        given = bound.arguments
    # Its check of the schema compares values, which torch cannot do in fp8.
    has_fp8 = any(getattr(each, "dtype", None) is torch.float8_e4m3fn for each in given.values())
    tests = [
        "test_autograd_registration",
        "test_faketensor",
        "test_aot_dispatch_dynamic",
        *["test_schema"] * (not has_fp8),
    ]
    assert set(torch.library.opcheck(operator, (), given, test_utils=tests).values()) == {"SUCCESS"}
