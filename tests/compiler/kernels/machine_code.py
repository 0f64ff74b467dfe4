"""Reads a built kernel's code: how it accesses memory, whether it spills, and one fault of ptxas."""

import re

from compiler.build.triton_private import compile_request

_INSTRUCTION = re.compile(r"(?:@!?U?P\d+\s+)?([A-Z][A-Z0-9_.x]+)\s+(.*);")
_LAYOUT = re.compile(r"(#\w+) = #ttg.blocked<{sizePerThread = \[(.*?)\], threadsPerWarp = \[(.*?)\].*order = \[(.*?)\]")
_LOAD = re.compile(r"tt\.load .*x!tt\.ptr<[a-z]+(\d+)>, (#\w+)>")


def build_for(source, arch):
    return compile_request(source.request(arch))


def spills(binary):
    return bool(re.search(r"\b(STL|LDL)\b", binary.asm["sass"]))


def access_widths(binary, kind):
    """The bytes that one thread moves in each of its loads (`ld`) or stores (`st`)."""
    found = re.findall(rf"\b{kind}\.global[.\w:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", binary.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def warp_spans(binary):
    """For each load of a tile, the bytes that a warp reads along the side that Triton takes for contiguous."""
    code = binary.asm["ttgir"]
    layouts = {
        name: [[int(each) for each in text.split(",")] for text in lists] for name, *lists in _LAYOUT.findall(code)
    }
    spans = []
    for bits, name in _LOAD.findall(code):
        per_thread, per_warp, (side, *_) = layouts[name]
        spans.append(per_thread[side] * per_warp[side] * int(bits) // 8)
    return spans


def unwritten_registers(sass):
    """The uniform registers that ptxas reads though nothing has written them."""
    written, found = set(), set()
    for name, operands in _INSTRUCTION.findall(sass):
        target = re.match(r"UR(\d+),", operands) if name.startswith(("U", "S2UR", "R2UR", "REDUX", "VOTEU")) else None
        target = target or (
            re.match(r"U?P\w+, UR(\d+),", operands) if name.startswith(("R2UR", "ULOP3", "ELECT")) else None
        )
        read = {int(number) for number in re.findall(r"(?<!gdesc\[)UR(\d+)", operands[target.end() if target else 0 :])}
        for number in re.findall(r"gdesc\[UR(\d+)\]", operands):  # Only the right operand's half is always in use.
            read |= {int(number) + 2, int(number) + 3}
        found |= read - written
        if target:
            written |= {int(target[1]) + part for part in range(2 if ".64" in name or "WIDE" in name else 1)}
    return found
