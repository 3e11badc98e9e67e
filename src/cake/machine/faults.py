"""What can go wrong in one concrete run."""

from cake.ir.diagnostics import Code

DEADLOCK = Code(
    "R001", "safety", "the run is stuck", "make every wait's arrivals and bytes happen; `cake check` finds the cause"
)
OUT_OF_BOUNDS = Code(
    "R002", "safety", "an index left its buffer, barrier or cluster", "keep the index within the declared extent"
)
BROKEN_PRECONDITION = Code(
    "R003", "semantics", "a declared precondition is false", "correct the data, or the assumption"
)
BARRIER_MISUSE = Code(
    "R004",
    "safety",
    "a barrier was used in a way that the hardware leaves undefined",
    "initialize it first, and arrive as often as its count",
)
DIVERGED = Code("R005", "hardware", "only some threads reached a collective instruction", "move it out of the branch")
MISALIGNED = Code("R006", "hardware", "an index is not aligned", "make it a multiple of the alignment")
RUNAWAY = Code("R007", "safety", "the run does not end", "check the loop's step and its condition")
