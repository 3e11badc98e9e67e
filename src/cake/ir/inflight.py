"""Which registers asynchronous work may still own at each instruction, over all paths."""

from __future__ import annotations

from cake.ir.effects import Commits, Drains, Holds
from cake.ir.program import Body, For, If, Instruction, While

Claim = tuple[Instruction, Holds, int]
"""The instruction that took registers, and the number of commits to its queue since."""
_OLDEST = 9


def claims_before(body: Body) -> dict[int, set[Claim]]:
    """For the `id` of each instruction, the claims that may be open when it starts."""
    found: dict[int, set[Claim]] = {}
    _flow(body, set(), found)
    return found


def claims_after(instruction: Instruction, claims: set[Claim]) -> set[Claim]:
    for effect in instruction.effects:
        if isinstance(effect, Holds):
            claims = claims | {(instruction, effect, 0)}
        elif isinstance(effect, Commits):
            claims = {(by, held, min(age + (held.queue == effect.queue), _OLDEST)) for by, held, age in claims}
        elif isinstance(effect, Drains):
            claims = {(by, held, age) for by, held, age in claims if held.queue != effect.queue or age <= effect.keep}
    return claims


def _flow(body: Body, claims: set[Claim], found: dict[int, set[Claim]]) -> set[Claim]:
    for statement in body:
        if isinstance(statement, Instruction):
            found.setdefault(id(statement), set()).update(claims)
            claims = claims_after(statement, claims)
        elif isinstance(statement, If):
            claims = _flow(statement.body, claims, found) | _flow(statement.otherwise, claims, found)
        elif isinstance(statement, For | While):
            while not (after := _flow(statement.body, claims, found)) <= claims:
                claims = claims | after
        else:
            claims = _flow(statement.bodies[0], claims, found)
    return claims
