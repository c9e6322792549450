from torch_cases import Case, bools, compare, floats, indices, ints, layouts

BLOCKS = [floats(3, 5, 7), floats(3, 5, 7, strided=True), floats(3, 5, 0)]


def on_blocks(*expressions, order=1):
    pairs = [e if isinstance(e, tuple) else (e,) for e in expressions]
    return [Case(*pair, order=order, x=x) for pair in pairs for x in BLOCKS]


test_views = compare(
    on_blocks(
        "x.reshape(5, 3, -1)",
        "x.flatten(1)",
        "x[:, None].squeeze(dim=1)",
        "x.unsqueeze(-2).expand(2, -1, -1, 3, -1)",
        "x.permute(2, 0, 1).contiguous()",
        "x.transpose(0, -1).movedim(0, 1)",
        ("x.T", "x.mT"),
        "x.flip((0, 2))",
        "x.unfold(1, 2, 2)",
        "x.flatten(0, 1).unflatten(0, (-1, 3))",
    )
    + [Case("x.t().expand_as(y).contiguous().view_as(y[None])", x=floats(3, 1), y=ints(2, 3))]
    + [Case("y.type_as(x)", x=floats(3), y=ints(2, 3))]
    + [Case(e, x=floats()) for e in ("x.flatten()", "x.squeeze()", "x.broadcast_to((2, 3))")]
)

test_pieces = compare(
    on_blocks(
        ("x.shrink([(1, 3), (2, 2), None])", "x[1:3, 2:2]"),
        ("x.pad([(1, 0), (-1, 2), (0, 3)])", "F.pad(x, (0, 3, -1, 2, 1, 0))"),
        ("x.pad([None, (2, 1), None], -1.5)", "F.pad(x, (0, 0, 2, 1), value=-1.5)"),
        "x.split(2, 1)",
        "x.split([1, 0, 2])",
        "x.chunk(3, dim=-1)",
        "x.unbind()",
        "Tensor.cat([x, x[:, :2] * 2], 1)",
        "Tensor.cat([x, x[:0], x[1:] + 1, -x])",
        "Tensor.stack([x, x * 2, x * 3], dim=-2)",
        ("x.stack_with(x + 1)", "torch.stack([x, x + 1])"),
        "x.repeat(2, 1, 2, 1)",
        "x.repeat_interleave(2, 1)",
        "x.roll((1, -7), (0, 1))",
        "x.tril(1)",
        "x.triu(-2)",
        "x.diagonal(1, 1, 2)",
    )
    + [
        Case(f"x.pad([None, (2, 1), (0, 3)], mode={m!r})", f"F.pad(x, (0, 3, 2, 1), {m!r})", x=x)
        for m in ("reflect", "replicate", "circular")
        for x in BLOCKS[:1]
    ]
    + [Case(e, x=x) for e in ("x.roll(3)", "x.repeat_interleave(2)") for x in layouts()]
    + [Case("Tensor.cat([x, y])", x=ints(2), y=floats(3))]
)

test_gathers_and_scatters = compare(
    [
        case
        for x in BLOCKS[:2]
        for i in (indices(2, 11, 7, high=5), indices(3, 0, 7, high=5))
        for case in (
            Case("x.gather(1, i).square()", x=x, i=i),
            Case("x.scatter_add(1, i, y).square()", x=x, i=i, y=floats(*i.shape)),
            Case("x.scatter(1, i, 2.0)", x=x, i=i),
            Case("x.index_select(-2, i.flatten())", x=x, i=i),
        )
    ]
    + [Case("x.scatter(0, i, y)", x=floats(4, 2), i=[[3, 0], [1, 2]], y=floats(2, 2))]
    + [
        Case("i.embedding(w, 1).square()", "F.embedding(i, w, 1).square()", i=i, w=floats(5, 7))
        for i in (indices(3, 11, high=5), indices(high=5))
    ]
    + [Case("i.embedding(w)", "w[i]", i=indices(0, high=5), w=floats(5, 7))]
    + [Case("i.one_hot(5)", "F.one_hot(i, 5)", i=indices(*s, high=5)) for s in ((3, 7), (), (0,))]
    + [Case("x[i, :, -1].square()", x=BLOCKS[1], i=indices(2, 4, low=-3, high=3))]
    + [Case("x[m]", x=BLOCKS[0], m=bools(3, 5)), Case("m.nonzero()", m=bools(7, 11))]
    + [Case("x[1:, ::2, None, 1:6:3].square()", x=x) for x in BLOCKS]
)

test_creation = compare(
    [
        Case("Tensor.zeros(2, 3)"),
        Case("Tensor.ones((0, 3))"),
        Case("Tensor.full((), 2.5)"),
        Case("Tensor.full((2,), True)"),
        Case("Tensor.full((2,), 7)"),
        Case("Tensor.arange(7)"),
        Case("Tensor.arange(9, -4, -3)"),
        Case("Tensor.arange(3, 3)"),
        Case("Tensor.arange(0, 1, 0.3)"),
        Case("Tensor.arange(5.0)"),
        Case("Tensor.arange(0, 9, 2, dtypes.f64)", "torch.arange(0, 9, 2).double()"),
        Case("Tensor.linspace(-1, 2, 7)"),
        Case("Tensor.linspace(3, 4, 1)"),
        Case("Tensor.eye(3, 5)"),
        Case("Tensor.zeros_like(x)", x=ints(3)),
        Case("Tensor.ones_like(x)", x=bools(3)),
        Case("Tensor.full_like(x, 3)", x=floats(3)),
    ]
)
