"""Works around faults of ptxas by rewriting PTX into equivalent forms."""

import re
from collections import defaultdict

_PACKED_ADD = re.compile(r"add\.s16x2\s+(%r\d+), (%r\d+), (%r\d+);")
_UNPACKED_ADD = (
    r"{ .reg .b16 a, b, c, d; mov.b32 {a, b}, \2; mov.b32 {c, d}, \3; "
    r"add.s16 a, a, c; add.s16 b, b, d; mov.b32 \1, {a, b}; }"
)
_WGMMA = re.compile(r"wgmma\.mma_async[^;]+;")
_WIDENING = re.compile(r"cvt\.u64\.u32\s+(%rd\d+), (%r\d+);")
_WIDE_ADD = re.compile(r"add\.s64\s+(%rd\d+), (%rd\d+), (-?\d+);")
_WAIT = "wgmma.wait_group.sync.aligned 0;"
_WGMMA_OR_LABEL = re.compile(r"wgmma\.|(?!\$L__tmp)[$\w]+:")  # Nothing jumps to a label of the line table.


def patched(ptx: str) -> str:
    return _without_second_waits(_without_shared_descriptor_bases(_without_packed_adds(ptx)))


def _without_second_waits(ptx: str) -> str:
    """Triton waits once for each accumulator. Given a wait with nothing pending, ptxas serialises all wgmmas."""
    kept, has_waited = [], False
    for line in ptx.splitlines(keepends=True):
        text = line.strip()
        if not (has_waited and text == _WAIT):
            kept.append(line)
        if _WGMMA_OR_LABEL.match(text):
            has_waited = text == _WAIT
    return "".join(kept)


def _without_packed_adds(ptx: str) -> str:
    """LLVM packs small index sums in pairs, and ptxas 12.8 then drops the constant from `add.s16x2`."""
    return _PACKED_ADD.sub(_UNPACKED_ADD, ptx)


def _without_shared_descriptor_bases(ptx: str) -> str:
    """A wgmma matrix descriptor is a tile's 14-bit address plus a constant whose high word holds the tile's layout.

    Where tiles of two layouts take turns at one address, ptxas 12.8 derives some of their descriptors from
    a register that nothing has written. Adding the low words alone avoids that, and cannot carry.
    """
    descriptors = set(re.findall(r"%rd\d+", "".join(_WGMMA.findall(ptx))))
    bases = dict(_WIDENING.findall(ptx))
    layouts = defaultdict(set)
    for result, base, constant in _WIDE_ADD.findall(ptx):
        if result in descriptors and base in bases:
            layouts[base].add(int(constant) >> 32)

    def word_by_word(match: re.Match[str]) -> str:
        result, base, constant = match.groups()
        high, low = divmod(int(constant) % 2**64, 2**32)
        if result not in descriptors or len(layouts[base]) < 2 or low >= 2**31:
            return match[0]
        return f"{{ .reg .b32 low; add.s32 low, {bases[base]}, {low}; mov.b64 {result}, {{low, {high}}}; }}"

    return _WIDE_ADD.sub(word_by_word, ptx)
