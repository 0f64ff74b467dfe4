"""Reads SASS for one fault of ptxas: using a uniform register that nothing has written."""

import re

_INSTRUCTION = re.compile(r"(?:@!?U?P\d+\s+)?([A-Z][A-Z0-9_.x]+)\s+(.*);")


def unwritten_registers(sass):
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
