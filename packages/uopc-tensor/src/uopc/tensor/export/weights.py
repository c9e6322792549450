"""What an export's weights file holds, and what its C accepts in another file.

The model's tensors have their own names. An optimizer's begin with `optimizer.`, and all others but
the random state with `tensor.`. The record lists them, so that the file can pass for a checkpoint.
"""

from __future__ import annotations

import enum
import hashlib
import re
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from uopc.ir import dtypes
from uopc.tensor.export.capture import Captured
from uopc.tensor.export.names import Names
from uopc.tensor.lazy.values import LEAF, Value
from uopc.tensor.plans.realize import realize
from uopc.tensor.weights import file_format

OTHER: Final = "tensor."
RANDOM_STATE: Final = "random_state"
_PRESET_BYTES: Final = 1 << 20  # Of constants in the C source. Much more would slow its build.
_DIGEST_DIGITS: Final = 16
_GROUP: Final = re.compile(r"\.groups\.(\d+)$")
_UNSAVED: Final = re.compile(
    rb'.{8}(%b\w{8}\\",\\"export\\":\{\\"saved\\":false|%b\w{8}","saved":"0)'
    % (re.escape(file_format.OPENING.encode()), file_format.OLD_EXPORT),
    re.DOTALL,
)


class Need(enum.Enum):
    """What C asks of a tensor in a file. For the last two, its source has the exported bytes."""

    REQUIRED = enum.auto()
    OPTIONAL = enum.auto()
    UNCHANGED = enum.auto()


class WeightsFile(NamedTuple):
    """`values` begins with those of the graph's slots. Another file may have `unused` too."""

    values: dict[str, Value]
    needs: dict[str, Need]
    unused: list[str]
    parts: list[str]
    others: list[str]

    def fields(self, *, saved: bool) -> dict[str, Any]:
        """For the record. A file that C has `saved` is the user's, and no export replaces it."""
        return {"export": {"saved": saved, "parts": self.parts, "others": self.others}}


def weights_file(captured: Captured, names: Names) -> WeightsFile:
    trained = dict(names.model)
    for part, state in names.parts.items():
        for name, tensor in state.items():
            trained[_free(f"{part}.{name}", trained)] = tensor
    known = {id(tensor): OTHER + name for name, tensor in names.others.items()}
    known |= {id(tensor): name for name, tensor in reversed(trained.items())}
    written = {slot - len(captured.arguments) for slot in captured.writes}
    values, spare, numbered = dict[str, Value](), list[str](), f"{OTHER}{_digest(captured)}."
    for at, (value, holder) in enumerate(zip(captured.weights, captured.holders, strict=True)):
        if holder is None:
            name, is_spare = RANDOM_STATE if at in written else f"{numbered}{at}", True
        else:
            name = known.get(id(holder), f"{numbered}{at}")
            is_spare = id(holder) in known and not (at in written or holder._value.role == LEAF)
        if holder is None or name in values or trained.get(name) is not holder:
            name = _free(name, trained, values)
            spare += [name] * is_spare
        values[name] = value

    # A file of the model alone lacks the function's constants, so the source has them too.
    # Without a model, those constants are the weights.
    needs, room = dict.fromkeys(values, Need.REQUIRED), _PRESET_BYTES
    for name in sorted(spare if names.model else [], key=lambda name: values[name].kind.nbytes):
        if (room := room - int(values[name].kind.nbytes)) >= 0:
            needs[name] = Need.OPTIONAL
    if captured.changes_state:  # Then what C saves must be enough for Python to go on from.
        unread = {name: x for name, x in trained.items() if name not in values}
        unread = {name: x for name, x in unread.items() if known[id(x)] == name}
        realize(list(unread.values()))
        for name, tensor in unread.items():
            values[name] = tensor._value
            needs[name] = Need.UNCHANGED if _is_place(name, tensor._value) else Need.REQUIRED
    # A group gains its initial rate when a schedule first sees it, and only schedules read that.
    rates = [_GROUP.sub(r".initial.\1", name) for name in values if _GROUP.search(name)]
    needs |= {name: Need.OPTIONAL for name in rates if name in values}
    unused = [name for name in (*names.model, *rates) if name not in values]
    others = [name for name in values if name not in trained]
    return WeightsFile(values, needs, unused, list(names.parts), others)


def _digest(captured: Captured) -> str:
    """Part of each numbered name, so that another function's tensors cannot pass for these."""
    kinds = [captured.arguments, [value.kind for value in captured.weights], captured.results]
    listed = [[(kind.dtype.name, kind.shape) for kind in each] for each in kinds]
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:_DIGEST_DIGITS]


def _free(name: str, *taken: Mapping[str, object]) -> str:
    while any(name in names for names in taken):
        name += "_"
    return name


def _is_place(name: str, value: Value) -> bool:
    """Whether it is where an optimizer has a parameter's settings and count, as kernels assume."""
    return ".place." in name and (value.kind.dtype, value.kind.shape) == (dtypes.i64, (2,))


def is_exported(start: bytes) -> bool:
    """Whether a file that starts with these bytes is one of these, as an export wrote it."""
    return bool(_UNSAVED.match(start))
