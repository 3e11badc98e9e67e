"""What neither the prover nor the simulator sees: the registers and the order that ptxas gives our kernels."""

import re
from typing import NamedTuple

import pytest

from cake.codegen.lower import entry_registers
from cake.dispatch import catalog
from cake.runtime.compiler import compile_program
from cake.targets import target_named

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@\S+ )?\s*([\w.]+)\s*(.*?)\s*;")
GLOBAL_ACCESS = re.compile(r"LDG|STG|REDG|ATOMG|UTMA(LDG|STG|RED)")
WRITES_NO_REGISTER = re.compile(r"ST|RED|SYNCS|BAR|WARPSYNC")


class Instruction(NamedTuple):
    is_conditional: bool
    opcode: str
    operands: list[str]


def parse(sass):
    instructions, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[f"`({label[1]})"] = len(instructions)
        elif found := INSTRUCTION.match(line):
            instructions.append(Instruction(bool(found[1]), found[2], found[3].split(", ")))
    return instructions, labels


def registers(operand, count):
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def written_by(opcode, operands):
    count = 4 if re.search(r"\.128|LDSM.*\.4", opcode) else 2 if re.search(r"\.64|WIDE|CS2R", opcode) else 1
    return frozenset() if WRITES_NO_REGISTER.match(opcode) else registers(operands[opcode.startswith("SHFL")], count)


def hazards(sass, dependent):
    """On every path: writes to a register of a product in flight, and global accesses before the grid wait.

    A path carries the registers of its committed groups of products, and last those of the open one.
    """
    (instructions, labels), found, seen = parse(sass), set(), set()
    paths = [(0, (frozenset(),), not dependent)]
    while paths:
        if (path := paths.pop()) in seen:
            continue
        seen.add(path)
        at, groups, waited = path
        is_conditional, opcode, operands = instructions[at]
        if product := re.match(r"[HQ]GMMA\.64x(\d+)", opcode):
            held = groups[-1] | registers(operands[0], int(product[1]) // 2) | registers(operands[1], 4)
            groups = (*groups[-8:-1], held, *[frozenset()] * ("gsb0" in operands))
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[-1], 16) :]
        elif any(written_by(opcode, operands) & group for group in groups):
            found.add(f"{opcode} writes {operands[0]} in flight")
        elif GLOBAL_ACCESS.match(opcode) and not waited:
            found.add(f"{opcode} before the grid wait")
        leaves = opcode in ("BRA", "EXIT") and not is_conditional and len(operands) == 1
        goes_on = not (leaves or opcode.startswith("RET"))
        following = [labels[each] for each in operands if each in labels and opcode != "BSSY"] + [at + 1] * goes_on
        paths += [(each, groups, waited or opcode == "ACQBULK") for each in following]
    return found


def test_the_walk_finds_both_hazards():
    product = "HGMMA.64x8x16.F32 R4, R8, gdesc[UR4], R4, gsb0"
    lines = [
        "LDG.E R0, [R2.64]",
        "ACQBULK",
        product,
        "MOV R9, R0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "MOV R8, R4",
        "EXIT",
    ]
    sass = "\n".join(f" /*0*/ {line} ;" for line in lines)
    assert hazards(sass, dependent=True) == {"LDG.E before the grid wait", "MOV writes R9 in flight"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        *("attention-backward", "varlen-attention-backward", "attention-decode", "paged-attention"),
        *("attention-short", "sparse-attention", "mla-decode", "mqa-logits", "fused-moe-prefill", "fused-moe-bf16"),
    ],
)
def test_ptxas_keeps_products_waits_and_register_budgets(name):
    compiled = compile_program(catalog.schedule_named(name).trace(target="sm_90a"))
    _, *sections = re.split(r"\.section\s+\.text\.(\w+)", compiled.sass)
    code = dict(zip(sections[::2], sections[1::2], strict=True))
    for entry in compiled.lowered.entries:
        sass, kernel = code[entry.name], entry.kernel
        assert ("ACQBULK" in sass) == kernel.dependent and not hazards(sass, kernel.dependent), entry.name
        if any(role.registers for role in kernel.roles):
            # With fewer at entry than the budgets assume, the last role to ask would wait for ever.
            wanted = entry_registers(kernel, target_named("sm_90a").registers_per_sm)
            assert compiled.usage[entry.name].registers == wanted and "USETMAXREG" in sass
