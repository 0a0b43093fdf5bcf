"""Interprets the PTX that NVRTC makes of a kernel, a block's threads in step, and counts its work.

It is far slower than the fibers, but it runs what NVIDIA's compiler made rather than what g++ did:
it sees the loads that were widened or sent through the read-only cache. It knows only the
instructions that our kernels compile to.
"""

import functools
import re
from dataclasses import dataclass, field

import numpy as np

from . import nvrtc

WARP, BANKS, SECTOR = 32, 32, 32
TYPES = {"pred": np.uint8, "f32": np.float32}
TYPES |= {
    f"{k}{n}": np.dtype(f"{'i' if k == 's' else 'u'}{n // 8}").type
    for k in "bsu"
    for n in (8, 16, 32, 64)
}


def insert_bits(bits, word, start, length):
    mask = (1 << length) - 1 << start
    return word & ~mask | bits << start & mask


def permute_bytes(low, high, choices):
    pair = high.astype(np.uint64) << 32 | low
    return sum((pair >> 8 * (choices >> 4 * n & 7) & 0xFF) << 8 * n for n in range(4))


OPERATIONS = {
    **{"bfi": insert_bits, "prmt": permute_bytes},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"min": np.fmin, "max": np.fmax, "sqrt": np.sqrt, "ex2": np.exp2, "rcp": np.reciprocal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift, "div": np.divide, "mov": np.copy},
    **{"cvta": np.copy, "mad": lambda a, b, c: a * b + c},
}
COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
FREE = ("mov", "cvta")  # The assembler makes no instruction of most of these.


@dataclass
class Phase:
    """What one block did between two barriers."""

    instructions: np.ndarray
    """Of each warp."""
    busy_lanes: int = 0
    """Summed over the instructions."""
    wavefronts: int = 0
    """Turns at shared memory, shuffles included."""
    conflicts: int = 0
    """Of those turns, the ones that bank conflicts added."""
    global_bytes: int = 0
    """Whole sectors, counted anew for each warp's request."""


@dataclass
class Memory:
    address: int
    bytes: np.ndarray
    space: str
    uses: set = field(default_factory=set)


@functools.cache
def parse(ptx, name):
    """A kernel's instructions as (guard, opcode, operands), and where its labels are."""
    body = re.search(rf"\.entry {name}\(.*?^{{(.*?)^}}", ptx, re.S | re.M)[1]
    code, labels = [], {}
    for line in re.sub(r"//.*", "", body).replace("\t", " ").splitlines():
        if match := re.match(r"(\$\w+):", line):
            labels[match[1]] = len(code)
        elif match := re.match(r"[ {]*(?:@(\S+) +)?([a-z][\w.]*)(.*);", line):
            code.append((match[1], match[2].split("."), re.findall(r"[^\s,{}\[\]]+", match[3])))
    return code, labels


def wavefronts(addresses, threads, size):
    """The turns that requests take at shared memory, and the fewest that they could."""
    groups = threads // (WARP * 4 // max(size, 4))  # Wide accesses go 8 or 16 lanes at a time.
    words = np.unique(groups << 32 | addresses // 4)
    per_bank = np.bincount((words >> 32) * BANKS + words % BANKS, minlength=128 * BANKS)
    turns = per_bank.reshape(-1, BANKS).max(1)
    return int(turns.sum()), int(np.count_nonzero(turns))


class Block:
    def __init__(self, code, labels, memories, symbols, threads):
        self.code, self.labels, self.memories, self.threads = code, labels, memories, threads
        self.registers = {name: np.full(threads, n, np.uint64) for name, n in symbols.items()}
        self.registers["%tid.x"] = np.arange(threads, dtype=np.uint64)
        self.phases = []

    def run(self):
        """The threads furthest behind go first, so that those which parted meet again."""
        names = [".".join(opcode[:2]) for _, opcode, _ in self.code]
        halts = np.isin(names, ["bar.sync", "ret"])
        joins = np.isin(names, ["bar.warp", "shfl.sync"])
        stops = {*self.labels.values(), *np.flatnonzero(halts | joins).tolist()}
        at = np.zeros(self.threads, int)
        while True:
            self.phases.append(Phase(np.zeros(self.threads // WARP, int)))
            while True:
                together = (np.ptp(at.reshape(-1, WARP), axis=1) == 0).repeat(WARP)
                ready = ~halts[at] & (~joins[at] | together)
                if not ready.any():
                    break
                start = at[ready].min()
                self.run_straight(at, start, np.flatnonzero(ready & (at == start)), stops)
            assert halts[at].all() and len({names[i] for i in at}) == 1, "the threads diverged"
            if names[at[0]] == "ret":
                return self.phases
            at += 1

    def run_straight(self, at, position, threads, stops):
        warps, phase = np.unique(threads // WARP), self.phases[-1]
        while True:
            guard, opcode, operands = self.code[position]
            position += 1
            self.active = threads
            if guard:
                self.active = threads[self.read(guard.lstrip("!"), "pred") != (guard[0] == "!")]
            if opcode[0] not in FREE:
                phase.instructions[warps] += 1
                phase.busy_lanes += len(threads)
            if opcode[0] != "bra":
                self.execute(opcode, operands)
            if opcode[0] == "bra" or position in stops:
                break
        at[threads] = position
        if opcode[0] == "bra":
            at[self.active] = self.labels[operands[0]]

    def read(self, operand, kind):
        if operand in self.registers:
            bits = self.registers[operand][self.active]
        elif operand[0] == "%":  # Not set yet; the compiler copies such registers freely.
            bits = np.full(len(self.active), 2**64 - 1, np.uint64)
        else:
            number = int(operand.replace("0f", "0x").rstrip("U"), 0)
            bits = np.full(len(self.active), number % 2**64, np.uint64)
        if kind == "pred":
            return bits % 2 == 1
        return (
            bits.astype(np.uint32).view(np.float32) if kind == "f32" else bits.astype(TYPES[kind])
        )

    def write(self, register, values, kind):
        values = values.astype(TYPES[kind])
        whole = self.registers.setdefault(register, np.zeros(self.threads, np.uint64))
        whole[self.active] = values.view(np.uint32) if kind == "f32" else values

    def execute(self, opcode, operands):
        name, kind, (target, *sources) = opcode[0], opcode[-1], operands
        if name == "bar":
            return
        if name in ("ld", "st") and opcode[1] != "param":
            return self.access(opcode, operands)
        if name == "shfl":
            assert opcode[2] == "bfly"
            self.phases[-1].wavefronts += len(self.active) // WARP
            partners = self.active ^ self.read(sources[1], "s32")
            return self.write(target.split("|")[0], self.registers[sources[0]][partners], kind)
        if name == "mov" and len(sources) > 1:  # Only ever two 16-bit halves into a word.
            low, high = (self.read(source, "u16").astype(np.uint32) for source in sources)
            return self.write(target, high << 16 | low, kind)
        values = [self.read(source, kind) for source in sources]
        if name == "ld":
            result = values[0]
        elif name == "selp":
            result = np.where(self.read(sources[2], "pred"), *values[:2])
        elif name == "setp":
            unordered = np.isnan(values[0]) | np.isnan(values[1])
            ordered = COMPARISONS[opcode[1][:2]](*values) if opcode[1] != "nan" else False
            kind, result = "pred", np.where(unordered, opcode[1][2:] != "", ordered)
        elif name == "cvt":
            kind, result = opcode[-2], values[0].clip(0, 1) if "sat" in opcode else values[0]
        elif name == "fma":
            exact = values[0].astype(float) * values[1] + values[2]
            result = exact.astype(np.float32)
            if "rm" in opcode:
                result = np.where(result > exact, np.nextafter(result, -np.inf), result)
        elif name in ("dp2a", "dp4a"):
            assert "hi" not in opcode
            terms = int(name[2])
            pieces = values[0].view(TYPES[f"{opcode[-2][0]}{32 // terms}"]).reshape(-1, terms)
            factors = values[1].view(TYPES[f"{kind[0]}8"]).reshape(-1, 4)[:, :terms]
            result = (pieces.astype(int) * factors).sum(1) + values[2]
        elif "wide" in opcode or "hi" in opcode:
            bits = int(kind[1:])
            result = values[0].astype(object) * values[1] >> bits * ("hi" in opcode)
            kind, result = f"b{bits * (1 + ('wide' in opcode))}", (result % 2**64).astype(np.uint64)
            assert name == "mul"
        else:
            result = OPERATIONS[name](*values)
            result = ~values[0] if (name, kind) == ("not", "pred") else result
        self.write(target, result, kind)

    def access(self, opcode, operands):
        loads, kind, everyone = opcode[0] == "ld", opcode[-1], self.active
        *registers, place = operands if loads else (*operands[1:], operands[0])
        base, _, offset = place.partition("+")
        narrow = re.fullmatch(r"%r\d+", base)
        addresses = self.read(base, "s32" if narrow else "s64").astype(int) + int(offset or 0)
        width = np.dtype(TYPES[kind]).itemsize
        size, served, phase = width * len(registers), 0, self.phases[-1]
        assert not (addresses % size).any(), f"misaligned {'.'.join(opcode)}"
        for memory in self.memories:
            offsets = addresses - memory.address
            inside = (offsets >= 0) & (offsets + size <= len(memory.bytes))
            if not inside.any():
                continue
            self.active, served = everyone[inside], served + inside.sum()
            memory.uses.add("nc" if "nc" in opcode else opcode[0])
            for n, register in enumerate(registers):
                where = (offsets[inside] + n * width)[:, None] + np.arange(width)
                if loads:
                    self.write(register, memory.bytes[where].view(TYPES[kind])[:, 0], kind)
                else:
                    memory.bytes[where] = self.read(register, kind)[:, None].view(np.uint8)
            if memory.space == "shared":
                turns, fewest = wavefronts(offsets[inside], self.active, size)
                phase.wavefronts += turns
                phase.conflicts += turns - fewest
            elif memory.space == "global":
                sectors = self.active // WARP << 40 | offsets[inside] // SECTOR
                phase.global_bytes += SECTOR * len(np.unique(sectors))
        assert served == len(everyone), f"{'.'.join(opcode)} outside a buffer"


def launch(source, name, grid, block, shared, slots, arrays):
    """Run a kernel of one-dimensional blocks, and return each block's phases."""
    ptx = nvrtc.compile_for(source, "sm_90").ptx
    memories = [Memory(a.ctypes.data, a.reshape(-1).view(np.uint8), "global") for a in arrays]
    symbols = {f"{name}_param_{i}": n for i, n in enumerate(np.frombuffer(slots, np.uint64))}
    symbols |= {"%nctaid.x": grid[0], "%nctaid.y": grid[1], "%ntid.x": block[0]}
    declared = r"\.(shared|const) \.align \d+ \.b8 (\w+)\[(\d*)\](?: = \{(.*)\})?"
    for number, (space, symbol, size, values) in enumerate(re.findall(declared, ptx), 1):
        contents = np.zeros(int(size or shared), np.uint8)
        given = [int(byte) for byte in re.findall(r"\d+", values)]
        contents[: len(given)] = given
        symbols[symbol] = number << 20
        memories.append(Memory(number << 20, contents, space))

    blocks = []
    for y, x in np.ndindex(grid[1], grid[0]):
        for memory in memories:
            if memory.space == "shared":
                memory.bytes[:] = 0xFF
        place = {"%ctaid.x": x, "%ctaid.y": y}
        with np.errstate(all="ignore"):
            blocks.append(Block(*parse(ptx, name), memories, symbols | place, block[0]).run())
    for memory in memories:
        assert not {"nc", "st"} <= memory.uses, "the read-only cache reads what the launch writes"
    return blocks
