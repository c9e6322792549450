"""Seeded random loop programs. Each statement waits for the one before, so each has one meaning."""

import random

from uopc.ir import AxisType, Dim, Ops, UOp, dtypes, range_, sink

SIZE = 40
KINDS = [dtypes.f32, dtypes.f32, dtypes.i64, dtypes.i64, dtypes.i32, dtypes.u8, dtypes.f16]
ORDERED = [AxisType.LOOP, AxisType.LOOP, AxisType.REDUCE, AxisType.UPCAST]


class LoopWriter(random.Random):
    """Buffers 0 and 1 and the scratch are written. Buffer 2 is only read, so its loads can move."""

    def __init__(self, seed, size=SIZE):
        super().__init__(seed)
        *buffers, self.table = [UOp.buffer(slot, self.choice(KINDS), size) for slot in range(3)]
        self.size, self.scratch = size, UOp.alloc(0, self.choice(KINDS), size)
        self.memories, self.scalars = [*buffers, self.scratch], [self.randint(-1, 7)]
        self.index_type, self.loops, self.last = self.choice([dtypes.i32, dtypes.i64]), [], []

    def number(self, options):
        """One of the options, or sometimes a run-time length."""
        if isinstance(self.size, Dim) and self.random() < 0.3:
            options = [self.size, self.size, self.size - 1, self.size // 2, (self.size + 3) // 4]
        return UOp.const(self.choice(options), self.index_type)

    def integer(self):
        total = self.number([0, 0, 0, 1, -2, 9])
        for term in [*self.loops, UOp.param(0, self.index_type)]:
            factor = self.choice([0, 1, 1, 1, -1, 2, 8] if term.op is Ops.RANGE else [0, 0, 0, 1])
            total = total + term * factor if factor else total
        return self.choice([total] * 6 + [total // 2, total % 3, total.maximum(2)])

    def place(self, memory, index):
        """An address and its gate."""
        memory = memory if memory is self.table else memory.after(*self.last, *self.loops)
        gate = (index >= 0) & (index < self.size)
        return memory.index(index), gate & self.condition() if self.random() < 0.2 else gate

    def condition(self):
        return self.integer() < (self.integer() if self.random() < 0.5 else self.randint(0, 20))

    def load(self, readable):
        memory, index = self.choice([self.table, *readable]), self.integer()
        if self.random() < 0.15:
            index = self.load(readable).cast(self.index_type)
        if self.random() < 0.3:
            return self.place(memory, index % self.size)[0].load()
        return UOp.load(*self.place(memory, index))

    def value(self, dtype, readable, depth=2):
        kind = self.random()
        if kind < 0.1:
            return self.integer().cast(dtype)
        if kind < 0.4 or not depth:
            return self.load(readable).cast(dtype)
        if kind < 0.5 and len(self.loops) < 3:
            self.loops.append(loop := self.loop(self.choice(ORDERED)))
            term = self.value(dtypes.i32, readable, 0)
            self.loops.pop()
            return UOp(Ops.REDUCE, (term, loop), (self.choice([Ops.ADD, Ops.MAX]), 0)).cast(dtype)
        a, b = (self.value(dtype, readable, depth - 1) for _ in range(2))
        return self.choice([a + b, a + 1, a * b, a.maximum(b), self.condition().where(a, b)])

    def loop(self, kind):
        count = self.number([0, 1, 2, 3, 4, 5, 8, 9])
        count = count.minimum(5) if self.loops and count.op is not Ops.CONST else count
        if kind is AxisType.VECTOR:
            count = count.const_like(self.choice([2, 4, 8, 16]))
        elif self.random() < 0.3 and all(x.arg.kind is not AxisType.VECTOR for x in self.loops):
            count = self.integer().minimum(6)
        return range_(count, len(self.loops), kind)

    def stores(self):
        """Stores to different memories, which all see what was there before any of them."""
        shared, stores = self.value(self.choice(KINDS), self.memories), []
        for memory in self.sample(self.memories, self.choice([1, 1, 2, 3])):
            address, gate = self.place(memory, self.integer())
            own = self.value(memory.dtype, self.memories)
            stores.append(address.store(self.choice([own, shared.cast(memory.dtype)]), gate))
        return stores[0] if len(stores) == 1 else sink(*stores)

    def parallel(self):
        """A loop whose passes each update an element of their own."""
        memory, base = self.choice(self.memories[:2]), self.integer()
        self.loops.append(loop := self.loop(self.choice([AxisType.VECTOR] * 2 + [AxisType.THREAD])))
        address, gate = self.place(memory, base + loop * self.choice([1, 1, 1, 2, -1]))
        value = self.value(memory.dtype, [x for x in self.memories if x is not memory])
        self.loops.pop()
        return address.store(self.choice([value, value + address.load(gate)]), gate).end(loop)

    def statement(self):
        kind = self.random()
        if kind < 0.25:
            return self.parallel()
        if kind < 0.55 or len(self.loops) == 2:
            return self.stores()
        self.loops.append(loop := self.loop(self.choice(ORDERED)))
        body = self.block()
        self.loops.pop()
        return body.end(loop)

    def block(self):
        for _ in range(self.choice([1, 1, 2, 3])):
            self.last = [self.statement()]
        return self.last[-1]

    def program(self):
        i = range_(self.size, 0)
        self.last = [self.scratch.index(i).store(i.cast(self.scratch.dtype)).end(i)]
        return self.block()
