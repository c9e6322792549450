"""A dot instruction as a C function: its assembly where the C compiler has that, or else plain C.

So a program that was lowered for any machine's instructions gives its results on every other.
"""

from __future__ import annotations

from uopc.ir import dtypes
from uopc.ir.abi import DOTS, Dot, Spelling
from uopc.lower.emit.intrinsics import Intrinsics


def dot_function(name: str, lanes: int, c: Intrinsics) -> str:
    """The name of a function of `(a, b, c)`, on vectors or, with no lanes, on scalars."""
    dot, lines = DOTS[name], list[str]()
    word, total = c.type(dtypes.u32, lanes), c.type(dot.result, lanes)
    for spelling in dot.spellings:
        if 16 <= 4 * lanes <= spelling.widest:
            condition = " && ".join(f"defined({macro})" for macro in spelling.macros)
            lines += [f"#{'elif' if lines else 'if'} {condition}", *_assembly(spelling, word)]
    portable = _portable(dot, word, total, max(lanes, 1), c)
    body = [*lines, "#else", *portable, "#endif"] if lines else portable
    return c.define(total, f"{name}_{total}", f"{word} a, {word} b, {total} c", *body, "return c;")


def _assembly(spelling: Spelling, word: str) -> list[str]:
    text, kind = "; ".join(spelling.steps), spelling.registers
    spare = [name for name in "tu" if f"%[{name}]" in text]
    written = ", ".join([f'[c] "+{kind}"(c)', *[f'[{x}] "=&{kind}"({x})' for x in spare]])
    # Unless it is volatile, gcc for Arm moves all of a tile's loads ahead, and spills its totals.
    statement = f'__asm__ volatile("{text}" : {written} : [a] "{kind}"(a), [b] "{kind}"(b));'
    return [*[f"{word} {name};" for name in spare], statement]


def _portable(dot: Dot, word: str, total: str, lanes: int, c: Intrinsics) -> list[str]:
    terms, totals = lanes * dot.terms, lanes * 4 // dot.total.itemsize
    each, is_float = terms // totals, dot.total.is_float
    left, right = (c.type(dtypes.u16 if is_float else x) for x in (dot.left, dot.right))
    factors = [f"{side}.parts[{each} * i + j]" for side in "xy"]
    if is_float:
        widened = c.bitcast(dtypes.u32, dtypes.f32)
        factors = [f"{widened}(({c.type(dtypes.u32)}){x} << 16)" for x in factors]
    saturated = "sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum"
    return [
        f"union {{ {word} whole; {left} parts[{terms}]; }} x = {{a}};",
        f"union {{ {word} whole; {right} parts[{terms}]; }} y = {{b}};",
        f"union {{ {total} whole; {c.type(dot.total)} parts[{totals}]; }} z = {{c}};",
        f"for (int i = 0; i < {totals}; i++) {{",
        f"  {c.type(dtypes.f32 if is_float else dtypes.i64)} sum = 0;",
        f"  for (int j = 0; j < {each}; j++) sum += {' * '.join(factors)};",
        f"  z.parts[i] += {saturated if dot.total is dtypes.i16 else 'sum'};",
        "}",
        "c = z.whole;",
    ]
