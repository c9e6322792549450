"""The part of a `Device` that is the same on every machine."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from uopc.ir.abi.device import Device
from uopc.ir.abi.program import Program
from uopc.ir.abi.runtime.elements import checked_view, empty_view, typed_view
from uopc.ir.abi.storage.disk import NAME_PATTERN, DiskCache
from uopc.ir.dtype import Number
from uopc.ir.sizes import Dim, solve


class BaseDevice(Device):
    """A device that remembers in `cache`. A subclass adds `target`, `allocate` and `load`."""

    def __init__(self, cache: DiskCache) -> None:
        self._disk = cache

    def recall(self, name: str) -> bytes | None:
        """What any process gave to `remember` under this name, if the cache still has it."""
        return self._disk.get(_entry(name))

    def remember(self, name: str, data: bytes) -> None:
        """Keep bytes in the disk cache, if it can be written, under a hexadecimal digest."""
        self._disk.put(_entry(name), data)

    def run(
        self,
        program: Program,
        *arrays: object,
        scalars: Sequence[Number] = (),
        lengths: Mapping[str, int] | None = None,
    ) -> list[memoryview]:
        """Run a program on copies of arrays, and return each output as a flat, typed memoryview.

        `arrays` has a C-contiguous array (NumPy's, or anything with the buffer protocol) of the
        right dtype and size for each input slot; what is in an unused slot is ignored. An output
        that reuses an input is also written back into that array, unless the run fails.
        bf16 arrays are given as u16 bits, and both 16-bit floats are returned as u16 bits.

        `scalars` need not end with the program's lengths. Any that are not named in `lengths` are
        worked out from the sizes of the arrays.
        """
        given = len(program.inputs) - len(program.setups)
        used = [slot for slot, layout in enumerate(program.inputs[:given]) if layout]
        used += [slot for setup in program.setups for slot in setup.sources]
        if len(arrays) <= max(used, default=-1):
            raise TypeError(f"run: needs {max(used) + 1} arrays, got {len(arrays)}")
        if program.setups:
            made = [self.run(x.program, *[arrays[at] for at in x.sources]) for x in program.setups]
            arrays = (*(*arrays, *[None] * given)[:given], *[output for (output,) in made])
        program = _bound(program, arrays, lengths or {})
        if program.length_values and len(scalars) < len(program.scalars):
            count = len(program.scalars) - len(program.length_values)
            if len(scalars) < count and any(program.scalars[len(scalars) : count]):
                raise ValueError(f"run: needs {count} scalars, got {len(scalars)}")
            scalars = [*scalars, *[0] * count][:count] + list(program.length_values)
        layouts = {slot: layout for slot, layout in enumerate(program.inputs) if layout}
        written = {output.reuses for output in program.outputs if output.reuses is not None}
        views = {
            slot: checked_view(arrays[slot], layout, slot, written=slot in written)
            for slot, layout in layouts.items()
        }
        executable = self.load(program)
        inputs: list[Any] = [None] * len(program.inputs)
        for slot, view in views.items():
            inputs[slot] = self.allocate(view.nbytes)
            inputs[slot].write(view)
        outputs = [
            self.allocate(int(x.layout.nbytes)) if x.reuses is None else inputs[x.reuses]
            for x in program.outputs
        ]
        executable.run(inputs, outputs, scalars)
        results = [empty_view(output.layout) for output in program.outputs]
        for buffer, result in zip(outputs, results):
            buffer.read(result)
        for slot in written:
            inputs[slot].read(views[slot])
        return results


def _bound(program: Program, arrays: Sequence[object], given: Mapping[str, int]) -> Program:
    """The program at the given lengths, and at those that the arrays' sizes tell."""
    names = list(map(repr, program.lengths))
    if unknown := given.keys() - set(names):
        raise ValueError(f"run: the program has no length {min(unknown)!r}")
    equations = {}
    for slot, layout in enumerate(program.inputs):
        if layout and isinstance(layout.size, Dim):
            view = typed_view(arrays[slot], layout.dtype, slot)
            equations[f"run: the size of input {slot}"] = layout.size, view.nbytes // view.itemsize
    lengths = solve(equations, given)
    if missing := [name for name in names if name not in lengths]:
        example = ", ".join(f'"{name}": ...' for name in missing)
        raise ValueError(
            f"run: the arrays do not tell {' or '.join(missing)}; pass lengths={{{example}}}"
        )
    return program.at(lengths)


def _entry(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(f"a cache entry's name must be 32 to 128 hexadecimal digits, not {name!r}")
    return f"{name}.data"
