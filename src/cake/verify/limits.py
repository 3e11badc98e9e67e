"""Past one of these, the answer is a refusal or a lowered verdict, never a long wait."""

MAX_STATEMENTS = 50_000
"""In one kernel, after Python's loops are unrolled."""
MAX_NESTING = 24
MAX_EXPRESSION = 20_000
"""Nodes in the operands of one statement."""
