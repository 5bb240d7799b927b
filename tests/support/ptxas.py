"""NVIDIA's assembler and disassembler, and the architectures that every kernel is assembled for."""

import re
import tempfile
from collections import Counter
from pathlib import Path

from gemmsmith.cuda.inspection import assemble, run

__all__ = ["ARCHITECTURES", "assemble", "sass", "tensor_loops"]

ARCHITECTURES = (75, 80, 89, 90, 120)


def sass(assembled):
    """The machine code, as text."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(assembled.cubin)
        return run("nvidia-cuda-nvdisasm", "nvdisasm", "-c", cubin).stdout


def tensor_loops(assembled):
    """The machine instructions of each loop that uses the tensor cores, by opcode."""
    opcodes, labels, loops = [], {}, []
    for line in sass(assembled).splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?(\w+)", line):
            opcodes.append(instruction[1])
            if (branch := re.search(r"BRA.*(\.L\w+)", line)) and branch[1] in labels:
                loops.append(Counter(opcodes[labels[branch[1]] :]))
    return [loop for loop in loops if any(opcode.endswith("MMA") for opcode in loop)]
