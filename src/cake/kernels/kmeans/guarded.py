"""A 16-bit assign that gives up on data for which its own second search would be slow."""

import cake
from cake import InOut, Out, Strided, Tensor, f32, i32
from cake.helpers.portable import EVERY_TARGET, follow_previous_launch
from cake.kernels.kmeans import mma
from cake.kernels.kmeans.assign import EXAMPLE, B, D, Half, K, N
from cake.kernels.kmeans.doubts import MOST_SETTLED, Handover
from cake.kernels.kmeans.subsets import Among, Listed
from cake.runtime.schedule import Schedule


@cake.schedule(target=EVERY_TARGET, name="kmeans-restart-count", dependent=True)
def restart_count(
    doubtful: InOut[i32, 2],
    listed: InOut[i32, B, "N + 1"] | None,
    given_up: Out[i32, 1] | None,
    *,
    prepare_again: bool = False,
) -> None:
    team = cake.role("restart", warps=1)
    cake.grid(1)
    follow_previous_launch()
    with team:
        if listed is not None:
            for batch in cake.range(cake.thread(), listed.shape[0], team.threads):
                listed[batch, 0] = 0
        with cake.leader():
            so_far = doubtful[0] + doubtful[1] if given_up else 0
            earlier = cake.where(so_far > MOST_SETTLED, MOST_SETTLED + 1, 0)
            doubtful[0], doubtful[1] = earlier if prepare_again else 0, earlier
            if given_up:
                given_up[0] = earlier


@cake.program(target=EVERY_TARGET, name="kmeans-assign-guarded", static=[D], example=EXAMPLE)
def assign_guarded(
    x: Strided[Tensor[Half, B, N, D]],
    centroids: Strided[Tensor[Half, B, K, D]],
    labels: Out[i32, B, N],
    doubtful: InOut[i32, 2],
    listed: InOut[i32, B, "N + 1"] | None,
    count: Tensor[i32, 4] | None,
    bounds: InOut[f32, B, 2, N] | None,
    squares: InOut[f32, B, N] | None,
    *,
    schedule: Schedule = mma.assign,
    remember: bool = False,
    prepare_again: bool = False,
) -> None:
    """Run `schedule`, and count its doubtful points. The labels are final only if there are at most `MOST_SETTLED`.

    With `remember`, `doubtful` starts as zeros, and once a call has given up, the later ones do at once. They
    have the points prepared for the screen again only with `prepare_again`. The last three tensors come together.
    """
    given_up = cake.scratch(i32, (1,)) if remember else None
    restart_count(doubtful, listed, given_up, prepare_again=prepare_again)
    extras = {"among": Among(count, bounds), "squares": squares} if count and bounds else {}
    schedule(x, centroids, labels, doubtful=Handover(doubtful, Listed(listed) if listed else None, given_up), **extras)
