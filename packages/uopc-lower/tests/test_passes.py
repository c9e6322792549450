"""Single passes, as `.uir` before and after."""

from functools import partial

import pytest

from uopc.ir import parse, to_uir
from uopc.lower.cpu.partition import partition
from uopc.lower.cpu.vectorize import vectorize
from uopc.lower.emit.accumulate import accumulate
from uopc.lower.graph.prepare import prepare

MEMORY = """
%x = buffer 10 : dtype=f32 slot=0
%y = buffer 10 : dtype=f32 slot=1
%picks = buffer 2 : dtype=i32 slot=2
%zero = const 0 : dtype=i64
%three = const 3 : dtype=i64
%four = const 4 : dtype=i64
%seven = const 7 : dtype=i64
%ten = const 10 : dtype=i64
%y0 = index %y, %zero
"""

CASES = {
    "an index is clamped, and a flag reports it": (
        lambda graph: prepare(graph)[0],
        """
        %found = index %x, %picks
        %all = sink %found
        """,
        """
        %raised = max %picks, 0
        %negated = mul %raised, -1
        %limited = max %negated, -9
        %clamped = mul %limited, -1
        %found = index %x, %clamped
        %negative = cmplt %picks, 0
        %not_negative = cmpne %negative, true
        %below = cmplt %picks, 10
        %valid = and %not_negative, %below
        %invalid = cmpne %valid, true
        %flag = reduce %invalid : op=max pop=1
        %all = sink %found, %flag
        """,
    ),
    "a dot product gets an accumulator and a fused multiply-add": (
        partial(accumulate, fma=True),
        """
        %k = range %ten : idx=0 kind=reduce
        %at = index %x, %k
        %term = load %at
        %square = mul %term, %term
        %sum = reduce %square, %k : op=add
        %done = store %y0, %sum
        """,
        """
        %total = alloc 1 : dtype=f32 slot=0
        %first = index %total, %zero
        %clear = store %first, 0.0
        %k = range %ten : idx=0 kind=reduce
        %running = after %total, %clear, %k
        %cell = index %running, %zero
        %at = index %x, %k
        %term = load %at
        %old = load %cell
        %new = fma %term, %term, %old
        %keep = store %cell, %new
        %loop = end %keep, %k
        %finished = after %total, %loop
        %last = index %finished, %zero
        %sum = load %last
        %done = store %y0, %sum
        """,
    ),
    "a loop is split where its mask changes": (
        partition,
        """
        %i = range %ten : idx=0
        %from = index %x, %i
        %inside = cmplt %i, 7
        %value = load %from, %inside
        %to = index %y, %i
        %copy = store %to, %value
        %loop = end %copy, %i
        """,
        """
        %i = range %seven : idx=0
        %from = index %x, %i
        %value = load %from
        %to = index %y, %i
        %copy = store %to, %value
        %steady = end %copy, %i
        %j = range %three, %steady : idx=0
        %beyond = add %j, 7
        %margin = index %y, %beyond
        %fill = store %margin, 0.0
        %tail = end %fill, %j
        """,
    ),
    "every other element is two loads and a shuffle, within their span": (
        vectorize,
        """
        %lane = range %four : idx=0 kind=vector
        %even = mul %lane, 2
        %from = index %x, %even
        %value = load %from
        %to = index %y, %lane
        %copy = store %to, %value
        %all = end %copy, %lane
        """,
        """
        %x0 = index %x, %zero
        %low = load %x0 : shape=(4,)
        %x3 = index %x, %three
        %high = load %x3 : shape=(4,)
        %both = cat %low, %high, (0,)
        %lanes = stack 0, 2, 5, 7
        %value = index %both, %lanes
        %copy = store %y0, %value
        """,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_before_and_after(name):
    function, before, expected = CASES[name]
    assert to_uir(function(parse(MEMORY + before))) == to_uir(parse(MEMORY + expected))
