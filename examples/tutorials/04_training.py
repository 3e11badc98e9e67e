"""Tutorial 4: your own forward and backward schedules, in a torch training step. It needs torch."""

import copy

import torch

import cake
from cake import Out, Tensor, f32

M, N = cake.dims("M N")


def each_tile(like):
    """Helpers are plain Python.

    This one declares a grid and a role, and gives the layout and place of a block's tile.
    """
    row, col = cake.grid(cake.cdiv(like.shape[0], 4), cake.cdiv(like.shape[1], 128))
    return cake.role("team", warps=4), cake.blocked(4, 128, across=32, warps=4), (4 * row, 128 * col)


@cake.schedule(target="sm_90a")
def swiglu_forward(gate: Tensor[f32, M, N], up: Tensor[f32, M, N], out: Out[f32, M, N]):
    team, layout, at = each_tile(gate)
    with team:
        g = gate.load(layout, at=at)
        out.store(g / (1 + cake.exp(-g)) * up.load(layout, at=at), at=at)


@cake.schedule(target="sm_90a")
def swiglu_backward(
    gate: Tensor[f32, M, N],
    up: Tensor[f32, M, N],
    d_out: Tensor[f32, M, N],
    d_gate: Out[f32, M, N],
    d_up: Out[f32, M, N],
):
    team, layout, at = each_tile(gate)
    with team:
        g, u, d = (tensor.load(layout, at=at) for tensor in (gate, up, d_out))
        sigmoid = 1 / (1 + cake.exp(-g))
        d_gate.store(d * u * sigmoid * (1 + g * (1 - sigmoid)), at=at)
        d_up.store(d * g * sigmoid, at=at)


class SwiGLU(torch.autograd.Function):
    """Autograd is off inside these two methods, so schedules accept the tensors."""

    @staticmethod
    def forward(context, gate, up):
        context.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        swiglu_forward(gate, up, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, d_out):
        gate, up = context.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(up)
        swiglu_backward(gate, up, d_out.contiguous(), d_gate, d_up)
        return d_gate, d_up


def train(layers, activation, x, y):
    gate, up, down = layers
    optimizer, losses = torch.optim.SGD(layers.parameters(), lr=0.1), []
    for _ in range(5):
        loss = torch.nn.functional.mse_loss(down(activation(gate(x), up(x))), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        ours = torch.nn.ModuleList([torch.nn.Linear(8, 50), torch.nn.Linear(8, 50), torch.nn.Linear(50, 1)])
        x, y = torch.randn(30, 8), torch.randn(30, 1)
    stock = copy.deepcopy(ours)
    losses = train(ours, SwiGLU.apply, x, y)
    train(stock, lambda gate, up: torch.nn.functional.silu(gate) * up, x, y)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, and the weights match torch's own.")
