"""Finds a miscompilation in sm_90 machine code, without a GPU.

ptxas 12.8, which Triton 3.6 ships, can lose half of a tensor-core descriptor when a loop keeps very many of them in
registers. The kernel then reads a register that nothing wrote, and faults. The MLA kernel with one stage did.
"""

import re
import subprocess
import tempfile

import triton

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\S+) ?([^;]*);")
_REGISTER = re.compile(r"(U?R)(\d+)")


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def _word(operand, index):
    """The index-th register of an operand, or word of the stack."""
    if register := _REGISTER.fullmatch(operand):
        return f"{register[1]}{int(register[2]) + index}"
    return int(operand.strip("[]").removeprefix("R1") or "0", 16) + 4 * index if operand.startswith("[R1") else None


def undefined_descriptor_words(listing):
    """Follows the code from top to bottom, which meets every definition before its first use."""
    defined, count = {None}, 0
    for name, text in _INSTRUCTION.findall(listing):
        operands = [
            operand
            for operand in re.split(r",\s*", text.replace(".reuse", "").strip())
            if not re.match("!?U?P", operand)
        ]
        if "GMMA" in name:
            first, left_in_registers = re.search(r"gdesc\[(UR\d+)", text)[1], not operands[1].startswith("gdesc")
            count += sum(_word(first, index) not in defined for index in range(2 * left_in_registers, 4))
        elif operands and (name.startswith("STL") or _REGISTER.fullmatch(operands[0])):
            is_wide = re.search(r"\.(64|128)", name)
            for index in range(int(is_wide[1]) // 32 if is_wide else 1 + ("WIDE" in name or name == "CS2R")):
                sources = [
                    operand for operand in operands[1:] if name.startswith("LDL") or _REGISTER.fullmatch(operand)
                ]
                is_defined = all(_word(source, index if is_wide else 0) in defined for source in sources)
                (defined.add if is_defined else defined.discard)(_word(operands[0], index))
    return count
