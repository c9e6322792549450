"""Seeded random graphs.

A graph grows one step at a time. A step is kept only if right results can still be told from wrong
ones after it, so that few programs end in NaN or in an error that was not intended.
"""

import math

from allowed import RUN_ERRORS, Reference, UndecidedError
from lowering import layer_norm, over, softmax, swapped
from random_inputs import FLOATS, KINDS, ON_BITS, Leaves, size_of
from random_loops import SIZE, LoopWriter

from uopc.ir import TRANSCENDENTAL, Ops, UOp, WindowArg, dtypes, gradient, sink
from uopc.ir.analysis import memory_root
from uopc.ir.sizes import assuming, guess

ON_ANY = [Ops.ADD, Ops.MUL, Ops.MAX]
ON_INTEGERS = [Ops.FLOORDIV, Ops.FLOORMOD, Ops.SHL, Ops.SHR]
ON_ONE_FLOAT = [
    Ops.RECIP,
    Ops.SQRT,
    Ops.FLOOR,
    *[x for x in Ops if x in TRANSCENDENTAL - {Ops.POW}],
]
MOST_ELEMENTS = 1_500_000


class Builder(Leaves):
    """Each method in `STEPS` takes a value and returns a new one, or None if it does not apply."""

    def __init__(self, seed):
        super().__init__(seed)
        self.reference = Reference(self.arrays, self.scalars)
        # Leaving out some kinds of step makes long runs of the others likely.
        self.steps = {name: weight for name, weight in STEPS.items() if self.chance(0.5)}
        self.steps = self.steps or STEPS
        self.theme = self.choice([None] * 8 + [*THEMES, "long_attention"])
        if self.theme:
            self.steps = {name: weight / 8 for name, weight in self.steps.items()} | THEMES[
                self.theme
            ]
            self.budget, self.dtype = self.choice([4000, 30_000, 30_000]), self.choice(FLOATS)
        if self.theme in OPENINGS:  # A long sum of wild numbers tells nothing.
            self.budget, self.style = 30_000, self.choice(["small", "small", "real"])

    # Elementwise steps.

    def binary(self, x):
        others = [Ops.DIV, Ops.DIV, Ops.FMOD, Ops.POW, *ON_ANY * 2] if x.dtype.is_float else ON_BITS
        op = self.choice(ON_ANY * 2 + others + ON_INTEGERS * 2 * x.dtype.is_int)
        a, b = self.sample([x, self.operand(x.shape, x.dtype)], 2)
        if op in (Ops.FLOORDIV, Ops.FLOORMOD) and self.chance(0.5):
            b = b.ne(0).where(b, 3)
        return a - b if op is Ops.ADD and a.dtype.min and self.chance(0.4) else a.apply(op, b)

    def unary(self, x):
        if not x.dtype.is_float and self.chance(0.7):
            return ~x
        x, op = self.floating(x), self.choice([*ON_ONE_FLOAT, Ops.FMA])
        if op is Ops.FMA:
            return x.apply(op, self.operand(x.shape, x.dtype), self.operand(x.shape, x.dtype))
        positive = op in (Ops.SQRT, Ops.LOG, Ops.LOG2, Ops.LOG1P) and self.chance(0.7)
        return (x.maximum(-x) + 0.5 if positive else x).apply(op)

    def select(self, x):
        other, kind = self.operand(x.shape, x.dtype), self.random()
        if kind < 0.5:
            return self.condition(x.shape).where(*self.sample([x, other], 2))
        test = self.choice([UOp.__lt__, UOp.__gt__, UOp.__le__, UOp.ne, UOp.eq])(x, other)
        if kind < 0.6:
            return test
        no = other if self.chance(0.5) else self.operand(x.shape, x.dtype)
        return x.minimum(other) if kind < 0.7 else test.where(x, no)

    def convert(self, x):
        dtype = self.choice(KINDS)
        if self.chance(0.25) and x.dtype is not dtypes.bool:
            return x.bitcast(self.choice([d for d in KINDS[1:] if d.itemsize == x.dtype.itemsize]))
        return x.cast(dtype).cast(x.dtype) if self.chance(0.3) else x.cast(dtype)

    def call(self, x):
        body = UOp.param(0, x.dtype, x.shape).maximum(UOp.param(1, x.dtype, x.shape))
        return body.call(x, self.operand(x.shape, x.dtype))

    def identity(self, x):
        kind = self.randrange(3)
        if kind == 0:
            y = self.choice(self.values)
            return x.check(~(y < self.operand(y.shape, y.dtype).minimum(y)), "holds")
        return UOp(Ops.STAGE if kind == 1 else Ops.DETACH, (x,))

    def loop_size(self):
        return SIZE

    def by_hand(self, x):
        """A call of a random loop program, on some elements of `x`."""
        writer = LoopWriter(self.getrandbits(32), size := self.loop_size())
        body, scalar = sink(writer.program()), UOp.param(0, writer.index_type)
        body = body.substitute({scalar: scalar.const_like(writer.scalars[0])})
        nodes = body.toposort()
        written = [memory_root(node) for node in nodes if node.op is Ops.STORE]
        slots = [memory.arg.slot for memory in written if memory.op is Ops.BUFFER]
        if not slots or not size_of(x):
            return None
        first = x.reshape((math.prod(x.shape),)).pad([(0, size)]).shrink([(0, size)])
        arguments = [
            first.cast(y.dtype) if self.chance(0.5) else self.operand((size,), y.dtype)
            for y in (*writer.memories[:2], writer.table)
        ]
        return body.call(*arguments, name="by_hand", result=self.choice(slots))

    # Index maps.

    def reshape(self, x):
        rest, shape = size_of(x), []
        if not rest:
            return x.reshape(self.sample([0, self.randint(1, 4)], 2))
        if x.shape and self.chance(0.5):
            shape = list(x.shape[: self.randrange(len(x.shape))])
            rest //= math.prod(shape)
        for _ in range(self.randint(0, 2)):
            shape.append(self.choice([n for n in range(1, min(rest, 130) + 1) if rest % n == 0]))
            rest //= shape[-1]
        return x.reshape([*shape, rest])

    def view(self, x):
        for _ in range(self.choice([1, 1, 2, 3, 5])):
            x = self.one_view(x)
        return x

    def one_view(self, x):
        kind, rank = self.randrange(9), len(x.shape)
        if kind < 2 or not rank:
            return self.reshape(x)
        if kind < 4:
            return x.permute(self.sample(range(rank), rank))
        if kind == 4:
            return x.flip(self.axes(x))
        if kind == 5:
            cuts = [(self.up_to(n // 3), n - self.up_to(n // 3)) for n in x.shape]
            return x.shrink([cut if self.chance(0.6) else (0, n) for cut, n in zip(cuts, x.shape)])
        if kind == 6:
            margins = [self.choices([0, 0, 0, 1, 1, 2, 5, 17], k=2) for _ in x.shape]
            return x.pad([margin if self.chance(0.6) else (0, 0) for margin in margins])
        axis = self.randrange(rank)
        before, after = x.shape[:axis], x.shape[axis:]
        if kind == 7:
            copies = self.length(max(self.budget // max(size_of(x), 1), 3))
            return x.reshape((*before, 1, *after)).expand((*before, copies, *after))
        return self.window(x, axis)

    def corner(self, x):
        """So small a slice that it pays to compute nothing else."""
        starts = [self.randrange(max(n, 1)) for n in x.shape]
        cuts = [(at, min(at + self.randint(1, 3), n)) for at, n in zip(starts, x.shape)]
        return x.shrink([cut if self.chance(0.7) else (0, n) for cut, n in zip(cuts, x.shape)])

    def window(self, x, axis):
        if not x.shape[axis]:
            return x
        dilation = self.choice([1, 1, 1, 2, 3])
        size = min(self.choice([1, 2, 2, 3, 3, 5]), (x.shape[axis] - 1) // dilation + 1)
        return x.window(axis, size, self.choice([1, 1, 2, 2, 3]), dilation)

    def join(self, x):
        count = self.choice([0, 1, 1, 1, 2, 4])
        if not x.shape or self.chance(0.25):
            parts = [x, *[self.operand(x.shape, x.dtype) for _ in range(count)]]
            return UOp(Ops.STACK, self.sample(parts, len(parts)))
        axis, parts = self.randrange(len(x.shape)), [x]
        for _ in range(count):
            n = x.shape[axis] if self.chance(0.4) else self.length(max(x.shape[axis], 4))
            parts.append(self.operand((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype))
        return UOp(Ops.CAT, self.sample(parts, len(parts)), axis)

    def lookups(self, x):
        popped = self.randint(1, len(x.shape))
        room = self.budget // max(guess(math.prod(x.shape[popped:])), 1)
        shape = self.lengths(self.randint(0, 2), max(room, 4))
        return [self.indices(shape, n) for n in x.shape[:popped]]

    def gather(self, x):
        return x.index(*self.lookups(x)) if x.shape and size_of(x) else None

    def scatter(self, x):
        combine = self.choice([None, Ops.ADD, Ops.ADD])
        if not x.shape or not size_of(x):
            return None
        if self.chance(0.5):
            indices = self.lookups(x)
            values = self.operand(x.index(*indices).shape, x.dtype)
            return UOp(Ops.SCATTER, (x, values, *indices), combine)
        listed = self.randint(0, len(x.shape))
        leading = [self.length(20) or 1 for _ in range(self.randint(1, 2))]
        base = self.operand((*leading, *x.shape[listed:]), x.dtype)
        indices = [self.indices(x.shape[:listed], n) for n in leading]
        return UOp(Ops.SCATTER, (base, x, *indices), combine)

    # Reductions.

    def reduce(self, x):
        axes, op = self.axes(x), self.choice([Ops.ADD] * 5 + [Ops.MAX] * 3 + [Ops.MUL])
        axes = axes[:1] if self.chance(0.5) else axes
        return over(x, op if size_of(x) else Ops.ADD, *axes, keep=self.chance(0.3))

    def row_statistic(self, x):
        if not x.shape or not size_of(x):
            return None
        axes = self.axes(x)[:2] if self.chance(0.3) else [-1]
        statistic = over(x, self.choice([Ops.ADD, Ops.MAX]), *axes, keep=True)
        statistic = self.binary(statistic) if self.chance(0.3) else statistic
        return x.apply(self.choice([Ops.ADD, *ON_ANY]), statistic.expand(x.shape))

    def normalize(self, x):
        if not x.shape or not size_of(x):
            return None
        x = self.floating(x)
        if x.dtype is not dtypes.f16 and self.chance(0.4):
            return layer_norm(x)
        return softmax(self.condition(x.shape).where(x, -math.inf) if self.chance(0.6) else x)

    def pool(self, x):
        axes = self.axes(x)[:2]
        if not size_of(x):
            return None
        for axis in axes:
            x = self.window(x.pad([(self.randint(0, 1),) * 2 for _ in x.shape]), axis)
        return x.reduce(self.choice([Ops.ADD, Ops.MAX]), len(axes))

    def unwindow(self, x):
        if len(x.shape) < 2 or not size_of(x):
            return None
        axis, step, dilation = self.randrange(len(x.shape) - 1), *self.choices([1, 1, 2, 3], k=2)
        size = (x.shape[axis] - 1) * step + (x.shape[-1] - 1) * dilation + 1 + self.randrange(step)
        return UOp(Ops.UNWINDOW, (x,), WindowArg(axis, size, step, dilation))

    def contract(self, x):
        """Each axis of `x` is summed, shared with the other operand, or its own."""
        roles = self.choices(["summed", "shared", "own", "own"], k=len(x.shape))
        if roles and (self.chance(0.6) or "summed" not in roles):
            roles = ["own" if role == "summed" else role for role in roles[:-1]] + ["summed"]
        room = min(self.budget * 40, MOST_ELEMENTS) // max(size_of(x), 1)
        new = self.lengths(self.choice([0, 1, 1, 1, 1, 2]), room)
        shape, wide = (*x.shape, *new), self.dtype_for_product(x)
        theirs = [1 if role == "own" else n for role, n in zip(roles, x.shape)] + new
        other = self.operand(theirs, x.dtype) if self.chance(0.2) else self.array(theirs, x.dtype)
        other = self.binary(other) if self.chance(0.15) else other
        pair = [x.reshape(x.shape + (1,) * len(new)), other]
        a, b = (y.cast(wide).expand(shape) for y in self.sample(pair, 2))
        terms = self.condition(shape).where(a * b, 0) if self.chance(0.1) else a * b
        return over(terms, Ops.ADD, *[axis for axis, role in enumerate(roles) if role == "summed"])

    def dtype_for_product(self, x):
        return (
            dtypes.f32
            if x.dtype.is_float and x.dtype.itemsize == 2 and self.chance(0.7)
            else x.dtype
        )

    def matmul(self, a, b):
        (*batch, m, k), n = a.shape, b.shape[-1]
        rows = a.reshape((*batch, m, 1, k)).expand((*batch, m, n, k))
        columns = swapped(b).reshape((*b.shape[:-2], 1, n, k)).expand(rows.shape)
        return (rows * columns).reduce(Ops.ADD, 1)

    def layer(self, x):
        if len(x.shape) < 2:
            return None
        n = self.length(min(self.budget * 40, MOST_ELEMENTS) // max(size_of(x), 1))
        if self.chance(0.2) and size_of(x) * x.shape[-2] <= MOST_ELEMENTS:
            return self.matmul(x, swapped(self.operand(x.shape, x.dtype)))
        weights = self.array((x.shape[-1], n), x.dtype)
        if len(x.shape) == 2 and x.dtype is dtypes.f32 and self.chance(0.25):
            return UOp(Ops.WMMA, (x, weights, self.operand((x.shape[0], n), x.dtype)))
        y = self.matmul(x, weights)
        return (
            (y + self.buffer((n,), x.dtype).expand(y.shape)).maximum(0) if self.chance(0.5) else y
        )

    def convolve(self, x):
        if len(x.shape) < 2 or not size_of(x):
            return None
        spatial = min(self.choice([1, 2, 2]), len(x.shape) - 1)
        lead = len(x.shape) - spatial - 1
        x = x.pad([(0, 0)] * (lead + 1) + [(self.choice([0, 1, 1, 2]),) * 2] * spatial)
        for axis in range(lead + 1, lead + 1 + spatial):
            x = self.window(x, axis)
        taps, channels = list(range(len(x.shape) - spatial, len(x.shape))), x.shape[lead]
        if self.chance(0.2):
            weights = self.buffer((channels, *[1] * spatial, *x.shape[-spatial:]), x.dtype)
            return over(x * weights.expand(x.shape), Ops.ADD, *taps)
        filters = self.length(min(MOST_ELEMENTS // size_of(x), 40))
        weights = self.buffer((filters, channels, *[1] * spatial, *x.shape[-spatial:]), x.dtype)
        shape = (*x.shape[:lead], filters, *x.shape[lead:])
        terms = x.reshape((*x.shape[:lead], 1, *x.shape[lead:])).expand(shape) * weights.expand(
            shape
        )
        return over(terms, Ops.ADD, lead + 1, *[tap + 1 for tap in taps])

    def filter(self, x):
        """A convolution of (batch, channels, ...) in groups, which may be of one channel."""
        if not 2 < len(x.shape) < 5 or not size_of(x) or not isinstance(x.shape[1], int):
            return None
        (batch, channels), rank = x.shape[:2], len(x.shape) - 2
        groups = self.choice([n for n in (1, 1, 1, 2, channels) if channels % n == 0])
        inputs = channels // groups
        outputs = self.choice([1, 1, 2] if inputs == 1 else [inputs, 5, 8, 8, 16, 19, 32])
        margins = [self.choice([(0, 0), (1, 1), (1, 1), (0, 1), (2, 2)]) for _ in range(rank)]
        x = x.pad([(0, 0), (0, 0), *margins])
        for axis in range(2, 2 + rank):
            x = self.window(x, axis)
        places, taps = x.shape[2 : 2 + rank], x.shape[2 + rank :]
        shape = (batch, groups, outputs, inputs, *places, *taps)
        weights = self.buffer((1, groups, outputs, inputs, *[1] * rank, *taps), x.dtype)
        order = [0, 1, 2, *range(4, 4 + rank), 3, *range(4 + rank, len(shape))]
        pair = x.reshape((batch, groups, 1, *shape[3:])), weights
        a, b = (y.permute(order).expand([shape[axis] for axis in order]) for y in pair)
        y = (a * b).reduce(Ops.ADD, 1 + rank).reshape((batch, groups * outputs, *places))
        return y.maximum(0) if self.chance(0.3) else y

    def attend(self, x):
        if len(x.shape) < 2 or not size_of(x):
            return None
        x, (*batch, rows, depth) = self.floating(x), x.shape
        keys = rows if self.chance(0.6) else self.length(MOST_ELEMENTS // size_of(x)) or 1
        if size_of(x) * keys > MOST_ELEMENTS:
            return None
        k, v = (self.array((*batch, keys, depth), x.dtype) for _ in range(2))
        scores, kind = self.matmul(x, swapped(k)) * (0.25 / guess(depth)), self.random()
        if kind < 0.7:
            scores = self.masked(scores, self.hidden(scores.shape))
        elif kind < 0.85:
            scores = self.masked(scores, self.condition(scores.shape))
        return self.matmul(softmax(scores), v)

    def hidden(self, shape):
        """What a causal mask, a length or a window hides, as a formula or as data."""
        row, column = (self.position(shape, len(shape) - 2 + axis) for axis in (0, 1))
        length = self.scalar(self.randrange(guess(shape[-1])), dtypes.i32).expand(shape)
        last = self.choice([row, row, row + self.randint(1, 40), length, row + length])
        hidden = last < column
        if self.chance(0.3):
            hidden |= column < last - self.randint(0, 50)
        return UOp(Ops.STAGE, (hidden,)) if self.chance(0.3) else hidden

    def masked(self, scores, hidden):
        fill, kind = self.choice([-math.inf, -math.inf, -math.inf, -1e4]), self.random()
        if kind < 0.5:
            return hidden.where(fill, scores) * self.choice([1, 1, 0.5])
        bias = hidden.where(scores.const_like(fill), 0)
        if kind < 0.6:
            return bias.ne(0).where(fill, scores)
        return scores + (UOp(Ops.STAGE, (bias,)) if kind < 0.8 else bias)

    # First values, of kinds that few runs of steps would give.

    def long_attention(self):
        shape = [*self.choice([[], [2], [2], [3]]), self.choice([50, 64, 97, 128, 130, 160])]
        return self.attend(self.array([*map(self.size, shape), self.randint(1, 4)], self.dtype))

    def half_product(self):
        m, k, n = (self.size(self.choice([5, 16, 17, 32, 48, 64, 70, 128])) for _ in range(3))
        dtype = self.choice([dtypes.f16, dtypes.bf16])
        a, b = (self.array(shape, dtype).cast(dtypes.f32) for shape in ((m, k), (k, n)))
        return self.matmul(a, b)

    def strided_product(self):
        """The terms of one operand lie a power of two apart, and so evict each other."""
        k, n = map(self.size, [self.choice([17, 20, 24]), self.choice([97, 128, 200, 240])])
        rows = swapped(self.buffer((k, 512), dtypes.f32))
        return self.matmul(rows, self.array((k, n), dtypes.f32))

    def images(self):
        """A convolution with enough channels to have them last."""
        places = [
            self.size(self.choice([1, 3, 5, 7, 7, 10, 13])) for _ in range(self.choice([1, 2, 2]))
        ]
        shape = [self.size(self.choice([1, 1, 2, 3])), self.choice([3, 8, 8, 12, 16]), *places]
        return self.filter(self.array(shape, self.dtype))

    def long_sum(self):
        terms, few = self.choice([600, 1031, 4100, 9000]), self.choice([1, 2, 5, 8, 12])
        terms, few = self.size(terms), self.size(few)
        x = self.array((few, terms), self.dtype)
        if self.chance(0.5):
            return x.reduce(self.choice([Ops.ADD, Ops.ADD, Ops.MAX]), self.randint(1, 2))
        return self.matmul(x, self.array((terms, self.choice([1, 4, 9, 16])), self.dtype))

    # Whole programs.

    def fixed(self, x):
        """The value with the shapes that the data has."""
        return x

    def attempt(self, step, *arguments):
        return step(*arguments)

    def keeps(self, x):
        if x is None or len(x.shape) > 6 or size_of(x) > max(8 * self.budget, 2000):
            return False
        if any(size_of(node) > 2 * MOST_ELEMENTS for node in x.toposort()):
            return False
        try:
            telling = self.reference(self.fixed(x)).telling
        except (UndecidedError, *RUN_ERRORS):
            return False
        return not telling.size or telling.mean() >= 0.5

    def grow(self):
        rank = self.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4])
        shape = self.lengths(rank, self.budget)
        if self.theme == "rows":
            long = self.size(self.choice([16, 33, 64, 128, 128, 130, 160, 192, 256, 300]))
            other = self.choice([long, long, 4, 8, 16, 19, 32, self.length(200)])
            shape = [*self.choice([[], [], [2], [3], [2, 2]]), *self.sample([long, other], 2)]
            self.budget = 40_000
        elif self.theme == "updates":
            self.budget, self.dtype = self.choice([1, 4, 60, 500]), self.choice(KINDS)
            shape = self.lengths(min(rank, 2), self.budget)
        elif self.theme:
            self.budget = 500 if self.theme == "sums" else self.budget  # so that they can be nested
            shape = self.lengths(self.choice([2, 2, 3, 4]), self.budget)
        wanted = self.choice([2, 3, 4, 5, 6, 8, 11])
        if self.theme in OPENINGS and self.keeps(first := self.attempt(getattr(self, self.theme))):
            self.values.append(first)
            wanted = self.randint(1, 5 if self.theme == "images" else 3)
        else:
            self.values.append(self.array(shape, self.dtype))
        for _ in range(3 * wanted):
            x = self.values[-1] if self.chance(0.8) else self.choice(self.values)
            (name,) = self.choices(list(self.steps), list(self.steps.values()))
            if len(self.values) < wanted and self.keeps(y := self.attempt(getattr(self, name), x)):
                self.values.append(y)

    def gradients(self, y):
        """The gradients of some inputs, or the inputs after a step down them."""
        used = set(y.toposort())
        inputs = [x for x in self.leaves if x in used and x.dtype.is_float]
        if not y.dtype.is_float or not inputs or any(node.op is Ops.CALL for node in used):
            return []
        inputs = self.sample(inputs, min(len(inputs), 3))
        incoming = self.operand(y.shape, y.dtype)
        with assuming({}):
            found = gradient(y, inputs, incoming)
        return [x - g * 0.5 if self.chance(0.5) else g for x, g in zip(inputs, found)]

    def update(self):
        """A result that could take the place of an input, though perhaps not safely."""
        x = self.choice(self.leaves)
        changed = self.choice([x, x, x.flip(self.axes(x)), self.one_view(x)])
        changed = changed.reshape(x.shape) if math.prod(changed.shape) == math.prod(x.shape) else x
        step = self.choice(
            [self.binary, self.binary, self.scatter, self.row_statistic, self.select]
        )
        return step(changed) if self.chance(0.8) else changed

    def failure(self, x):
        kind = self.randrange(3)
        if kind == 0 and x.shape and x.shape[0]:
            return x.index(self.buffer((8,), dtypes.i32, x.shape[0] + 1) - self.randint(0, 1))
        if kind == 1:
            return x.cast(dtypes.i32) // self.buffer(x.shape, dtypes.i32, max(size_of(x) // 2, 1))
        return x.check(self.buffer((37,), dtypes.i32, 20).ne(0), "fails")

    def graph(self):
        self.grow()
        extra = self.choices(self.values, k=self.choice([0, 0, 0, 1, 1, 3]))
        if self.chance(0.9 if self.theme == "long_attention" else 0.5 if self.theme else 0.3):
            extra += self.attempt(self.gradients, self.values[-1]) or []
        extra += [self.attempt(self.update) for _ in range(self.choice([0, 0, 0, 1, 2]))]
        extra += self.values[1:] if self.theme == "updates" else []
        results = [self.values[-1], *filter(self.keeps, extra)]
        if self.chance(0.05):
            results.append(self.failure(self.choice(self.values)))
        return sink(*self.sample(results, len(results)))


STEPS = {
    "binary": 8,
    "unary": 4,
    "select": 4,
    "convert": 3,
    "identity": 1,
    "call": 2,
    "by_hand": 2,
    "corner": 1,
    "view": 8,
    "join": 2,
    "gather": 2,
    "scatter": 2,
    "reduce": 4,
    "row_statistic": 4,
    "normalize": 2,
    "pool": 2,
    "unwindow": 1,
    "contract": 4,
    "layer": 4,
    "convolve": 3,
    "attend": 2,
}
# Tiles, updates in place and row kernels have the most cases, and few mixed programs reach them.
THEMES = {
    "products": {"contract": 4, "layer": 4, "convolve": 3, "binary": 2, "view": 2, "pool": 1},
    "corners": {"corner": 4, "join": 3, "view": 3, "binary": 2, "pool": 1, "convolve": 1},
    "sums": {"reduce": 3, "row_statistic": 3, "layer": 2, "scatter": 1, "binary": 1},
    "updates": {"binary": 8, "select": 2, "convert": 2, "scatter": 1, "row_statistic": 1},
    "rows": {"attend": 3, "normalize": 4, "row_statistic": 3, "layer": 2, "binary": 2, "select": 1},
}
# These themes are named for the method that makes their first value.
OPENINGS = ("long_attention", "half_product", "strided_product", "long_sum", "images")
THEMES |= {name: {"binary": 2, "convert": 1, "view": 1} for name in OPENINGS}
THEMES["images"] = {"filter": 6, "binary": 3, "pool": 1, "join": 1, "view": 2, "row_statistic": 1}
