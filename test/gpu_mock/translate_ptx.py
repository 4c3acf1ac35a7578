"""Translates the kernels in a PTX file into C++ functions, each of which runs one thread.

    translate_ptx.py INPUT.ptx OUTPUT.cpp

An instruction becomes one statement, in the terms of instructions.hpp. Only what Starling's kernels
use is known, and anything else stops the build with the instruction's text.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

TYPES = {"f32": "float", "f64": "double", "pred": "uint8_t"} | {
    f"{kind}{bits}": f"{'int' if kind == 's' else 'uint'}{bits}_t"
    for kind in "bus"
    for bits in (8, 16, 32, 64)
}

SPECIAL_REGISTERS = {
    "%tid.x": "self.index",
    "%ntid.x": "self.home->threads",
    "%ctaid.x": "self.home->index.x",
    "%ctaid.y": "self.home->index.y",
    "%nctaid.x": "self.home->grid.x",
    "%nctaid.y": "self.home->grid.y",
    "%laneid": "self.lane()",
    "%lanemask_ge": "(~0U << self.lane())",
}

# By opcode, without its type. The operands and the result all have that type.
ARITHMETIC = {
    "mov": "{0}",
    "cvta.to.global": "{0}",
    "add": "{0} + {1}",
    "add.rn": "{0} + {1}",
    "sub": "{0} - {1}",
    "sub.rn": "{0} - {1}",
    "mul.lo": "{0} * {1}",
    "mul.rn": "{0} * {1}",
    "mad.lo": "{0} * {1} + {2}",
    "div": "{0} / {1}",
    "div.rn": "{0} / {1}",
    "rem": "{0} % {1}",
    "rcp.rn": "1 / {0}",
    "sqrt.rn": "std::sqrt({0})",
    "neg": "-{0}",
    "abs": "std::abs({0})",
    "min": "minimum({0}, {1})",
    "max": "maximum({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "shift_left({0}, {1})",
    "shr": "shift_right({0}, {1})",
    "bfi": "insert_field({0}, {1}, {2}, {3})",
    "brev": "reversed({0})",
    "clz": "std::countl_zero({0})",
    "popc": "std::popcount({0})",
    "selp": "{2} != 0 ? {0} : {1}",
}

# A comparison that ends in `u` also holds if an operand is NaN.
COMPARISONS = {
    "eq": "{0} == {1}",
    "ne": "{0} < {1} || {0} > {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "equ": "!({0} < {1} || {0} > {1})",
    "neu": "{0} != {1}",
    "ltu": "!({0} >= {1})",
    "leu": "!({0} > {1})",
    "gtu": "!({0} <= {1})",
    "geu": "!({0} < {1})",
}

ATOMICS = {"add": "+", "or": "|"}
SPACES = ("param", "shared", "local")
DECLARATION = re.compile(r"\.(param|shared|local) (?:\.align \d+ )?\.(\w+)\s+(\w+)(?:\[(\d+)\])?")


class UnknownInstructionError(Exception):
    pass


def bytes_in(ptx_type: str) -> int:
    return int(ptx_type[1:]) // 8


def elements_of(operand: str) -> list[str]:
    """The registers of a vector `{a, b}`, or the operand alone."""
    return [element.strip() for element in operand.strip("{}").split(",")]


def statements_in(body: str) -> Iterator[str]:
    """Inline assembly has scopes of its own, whose braces are dropped."""
    for text in re.sub(r"(\$\w+:)", r"\1;", body).split(";"):
        statement = " ".join(text.lstrip("{} \t\n").split())
        if statement and not statement.startswith((".reg", ".pragma")):
            yield statement


class Kernel:
    def __init__(self, name: str, parameters: str, body: str) -> None:
        self.name = name
        # A stretch is code without a label or a pause. A register is a temporary if only one
        # stretch uses it, and begins by writing it.
        self.stretch = 0
        self.first_stretches: dict[str, int] = {}
        self.lasting_registers: set[str] = set()
        self.offsets: dict[str, int] = {}  # Of each variable, in its space.
        self.space_bytes = dict.fromkeys(SPACES, 0)
        self.pauses = 0
        self.parameters = [self.declare(found) for found in DECLARATION.finditer(parameters)]
        self.lines = [self.translate(statement) for statement in statements_in(body)]

    def saved_registers(self) -> list[str]:
        """Those that a thread keeps in memory while it pauses. The compiler optimises the rest."""
        return sorted(self.lasting_registers) if self.pauses > 0 else []

    def function(self, identifier: str) -> str:
        saved = self.saved_registers()
        cases = "".join(f"case {n}: goto resume_{n}; " for n in range(1, self.pauses + 1))
        return "\n".join(
            [
                f"void {identifier}(thread& self) {{",
                *(f"uint64_t {name};" for name in self.first_stretches if name not in saved),
                f"struct saved_registers {{ {''.join(f'uint64_t {name}; ' for name in saved)}}};",
                f"auto& [{', '.join(saved)}] = *(saved_registers*)self.registers;" if saved else "",
                f"switch (self.resume_at) {{ {cases}}}",
                *self.lines,
                "}\n",
            ]
        )

    def description(self, identifier: str) -> str:
        """An initialiser of the struct `kernel`."""
        parameters = ", ".join(f"{{{offset}, {size}}}" for offset, size in self.parameters)
        sizes = ", ".join(str(self.space_bytes[space]) for space in SPACES)
        saved = len(self.saved_registers())
        return f'{{"{self.name}", {identifier}, {{{parameters}}}, {sizes}, {saved}}},'

    def declare(self, declaration: re.Match[str]) -> tuple[int, int]:
        """Places a variable in its space, and returns its offset and size."""
        space, ptx_type, name, count = declaration.groups()
        offset = self.offsets[name] = (self.space_bytes[space] + 15) // 16 * 16
        size = bytes_in(ptx_type) * int(count or 1)
        self.space_bytes[space] = offset + size
        return offset, size

    def translate(self, statement: str) -> str:
        if statement.endswith(":"):
            self.stretch += 1
            return f"{statement[1:]};"
        if declaration := DECLARATION.match(statement):
            self.declare(declaration)
            return ""
        guard, instruction = "", statement
        if statement.startswith("@"):
            predicate, instruction = statement[1:].split(" ", 1)
            guard = f"if ({self.bits(predicate)}) "
        opcode, _, rest = instruction.partition(" ")
        operands = [found.strip() for found in re.findall(r"\{[^}]*\}|[^, ][^,]*", rest)]
        try:
            return f"{guard}{{ {self.instruction(opcode.split('.'), operands)} }} // {opcode}"
        except (KeyError, UnknownInstructionError):
            sys.exit(f"translate_ptx.py does not know `{statement}`; add it there")

    def instruction(self, opcode: list[str], operands: list[str]) -> str:
        match opcode:
            case ["ret"]:
                return "return;"
            case ["bra", *_]:
                return f"goto {operands[0][1:]};"
            case ["membar" | "nanosleep", _]:
                return ""  # One thread runs at a time, and earlier blocks have finished.
            case ["ld" | "st" | "atom", *_]:
                return self.access(opcode, operands)
            case ["bar" | "shfl" | "vote", *_]:
                self.stretch += 1  # Some of its operands are read after the pause.
                return self.collective(opcode, operands)
            case _:
                return self.computation(opcode, operands[0], operands[1:])

    def computation(self, opcode: list[str], target: str, sources: list[str]) -> str:
        *operation, ptx_type = opcode
        if opcode == ["mov", "b64"] and target.startswith("{"):
            low, high = elements_of(target)
            whole = self.bits(sources[0])
            return self.assign(low, "b32", whole) + self.assign(high, "b32", f"{whole} >> 32")
        if opcode == ["mov", "b64"] and sources[0].startswith("{"):
            low, high = (self.value(half, "b32") for half in elements_of(sources[0]))
            return self.assign(target, "b64", f"uint64_t{{{high}}} << 32 | {low}")
        values = [self.value(source, ptx_type) for source in sources]
        match operation:
            case ["setp", comparison]:
                return self.assign(target, "pred", COMPARISONS[comparison].format(*values))
            case ["not"] if ptx_type == "pred":
                return self.assign(target, "pred", f"!{values[0]}")
            case ["mul", "wide"]:
                wide = f"{ptx_type[0]}{16 * bytes_in(ptx_type)}"
                return self.assign(target, wide, f"{TYPES[wide]}{{{values[0]}}} * {values[1]}")
            case ["cvt", "rni", "s64"]:
                return self.assign(target, "s64", f"nearest_integer({values[0]})")
            case ["cvt", "rn", result] | ["cvt", result]:
                return self.assign(target, result, values[0])
            case _:
                expression = ARITHMETIC[".".join(operation)].format(*values)
                return self.assign(target, ptx_type, expression)

    def access(self, opcode: list[str], operands: list[str]) -> str:
        """An address without a space is taken for a global one, and faults if it is not."""
        kind, *qualifiers, ptx_type = opcode
        space = next((word for word in qualifiers if word in SPACES), "global")
        address, data = operands[:2] if kind == "st" else (operands[1], operands[0])
        base, _, offset = address.strip("[]").partition("+")
        elements = list(enumerate(elements_of(data)))
        code = (
            f"auto* at = in_{space}<{TYPES[ptx_type]}, {len(elements)}>"
            f"(self, {self.bits(base)} + {offset or 0}); "
        )
        if kind == "ld":
            return code + "".join(self.assign(own, ptx_type, f"at[{i}]") for i, own in elements)
        if kind == "st":
            return code + "".join(f"at[{i}] = {self.value(own, ptx_type)};" for i, own in elements)
        update = f"*at {ATOMICS[qualifiers[-1]]}= {self.value(operands[2], ptx_type)};"
        return f"{code}const auto old = *at; {update} {self.assign(data, ptx_type, 'old')}"

    def collective(self, opcode: list[str], operands: list[str]) -> str:
        match opcode:
            case ["bar", "sync"] if operands == ["0"]:
                return self.pause("self.wait_for_block()")
            case ["shfl", "sync", mode, "b32"]:
                target, _, in_range = operands[0].partition("|")
                offer, distance, clamp, mask = (self.value(own, "b32") for own in operands[1:])
                return (
                    self.pause(f"self.wait_for_warp({mask}, {offer})")
                    + f"const auto got = shuffled(self, shuffle::{mode}, {distance}, {clamp}); "
                    + self.assign(target, "b32", "got.value")
                    + (self.assign(in_range, "pred", "got.is_in_range") if in_range else "")
                )
            case ["vote", "sync", mode, ptx_type]:
                offer, mask = self.value(operands[1], "pred"), self.value(operands[2], "b32")
                pause = self.pause(f"self.wait_for_warp({mask}, {offer})")
                return pause + self.assign(operands[0], ptx_type, f"vote_{mode}(self)")
            case _:
                raise UnknownInstructionError

    def pause(self, wait: str) -> str:
        """Returns from the function, whose next call goes on from here."""
        self.pauses += 1
        self.stretch += 1
        return f"{wait}; self.resume_at = {self.pauses}; return; resume_{self.pauses}:; "

    def assign(self, target: str, ptx_type: str, expression: str) -> str:
        return (
            f"{self.register(target, is_read=False)} = to_bits<{TYPES[ptx_type]}>({expression}); "
        )

    def value(self, operand: str, ptx_type: str) -> str:
        return f"from_bits<{TYPES[ptx_type]}>({self.bits(operand)})"

    def bits(self, operand: str) -> str:
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:])}"
        if operand in SPECIAL_REGISTERS:
            return SPECIAL_REGISTERS[operand]
        if operand in self.offsets:
            return str(self.offsets[operand])
        if re.fullmatch(r"0[fd][0-9A-F]+", operand):
            return f"0x{operand[2:]}ULL"
        if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", operand):
            return f"{operand.removesuffix('U')}ULL"
        return self.register(operand, is_read=True)

    def register(self, name: str, *, is_read: bool) -> str:
        # nvcc numbers its registers, and inline assembly gives them short names.
        if not re.fullmatch(r"%[a-z]+\d+|%SPL?|[a-z]\w*", name):
            raise UnknownInstructionError
        variable = name.replace("%", "reg_") if name.startswith("%") else f"asm_{name}"
        if self.first_stretches.get(variable, -1 if is_read else self.stretch) != self.stretch:
            self.lasting_registers.add(variable)
        self.first_stretches.setdefault(variable, self.stretch)
        return variable


def kernels_in(ptx: str) -> Iterator[Kernel]:
    for entry in re.sub(r"//.*", "", ptx).split(".entry ")[1:]:
        head, _, body = entry[: entry.rindex("}")].partition("{")
        name, _, parameters = head.partition("(")
        yield Kernel(name, parameters, body)


def main(source: str, target: str) -> None:
    kernels = {f"kernel_{n}": own for n, own in enumerate(kernels_in(Path(source).read_text()))}
    lines = [
        "#include <starling/test/gpu_mock/instructions.hpp>",
        "namespace starling::test::gpu_mock {",
        *(kernel.function(identifier) for identifier, kernel in kernels.items()),
        "std::vector<kernel> translated_kernels() { return {",
        *(kernel.description(identifier) for identifier, kernel in kernels.items()),
        "}; }",
        "}\n",
    ]
    Path(target).write_text("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
