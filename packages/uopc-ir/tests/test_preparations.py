"""What a device keeps for a program with lengths lasts just as long as that program."""

import sys
import weakref

from uopc.ir import Dim, dtypes
from uopc.ir.abi import Program, Target
from uopc.ir.abi.runtime import Preparations


def test_ctrl_c_cannot_leave_one_programs_kernels_to_the_next_at_its_address(monkeypatch):
    def interrupt(frame, event, argument):
        if event == "call":
            raise KeyboardInterrupt

    empty = {"kernels": (), "inputs": (), "outputs": (), "arena_bytes": 0}
    program = Program(target=Target(), scalars=(dtypes.i64,), lengths=(Dim("n", 8),), **empty)
    preparations = Preparations()
    made = weakref.ref(preparations.of(program.at({"n": 1}), lambda _: Target())[0])
    assert preparations.of(program.at({"n": 2}), None) == (made(), False)
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    sys.setprofile(interrupt)
    del program
    sys.setprofile(None)
    assert made() is None
