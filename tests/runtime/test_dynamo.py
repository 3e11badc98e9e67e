"""What `torch.compile` traces of a library function."""

import pytest

from cake import kernels


def test_tracing_never_reads_the_table_of_modules():
    """Dynamo would copy `sys.modules`, and fail whenever that imports one more."""
    torch, guarded = pytest.importorskip("torch"), []

    def note(guards):
        guarded.extend(guard.name for guard in guards)
        return [True] * len(guards)

    def layer(x, weight):
        return kernels.linear(x, weight)

    compiled = torch.compile(layer, fullgraph=True, backend="eager", options={"guard_filter_fn": note})
    x, weight = torch.ones(0, 8).bfloat16(), torch.ones(8, 8).bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        assert compiled(x, weight).shape == (0, 8)
    assert "x" in guarded and not [name for name in guarded if "sys" in name and "modules" in name]


def test_a_backward_pass_is_traced_even_where_torch_does_not_say_that_it_compiles():
    """As under torch 2.11's `torch.compile`."""
    torch = pytest.importorskip("torch")
    from functorch.compile import aot_function, make_boxed_func

    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    x, weight = torch.ones(0, 8).bfloat16(), torch.ones(8, 8).bfloat16().requires_grad_()
    aot_function(lambda x, weight: kernels.linear(x, weight), keep)(x, weight).sum().backward()
    assert "cake.summed_product" in graphs[1] and not weight.grad.any()
