from math import inf, nan

from torch_cases import Case, bools, compare, floats, ints, layouts, torch

BLOCK, STRIDED, EMPTY = floats(3, 5, 37), floats(3, 5, 7, strided=True), floats(3, 0, 2)
ODD = [[1.0, nan, 2.0], [-inf, -inf, -inf], [inf, 0.0, inf], [3.0, 3.0, -inf]]

test_reductions = compare(
    [Case(f"x.{name}()", x=x) for name in ("sum", "mean", "prod") for x in layouts(low=0.5)]
    + [Case(e, x=x) for e in ("x.max()", "x.min()", "x.norm()") for x in layouts()[1:]]
    + [
        Case(e, x=x)
        for e in ("x.sum((0, -1), True)", "x.mean(dim=1)", "x.prod(1)", "x.logsumexp(1)")
        for x in (BLOCK, STRIDED, EMPTY)
    ]
    + [
        Case(ours, theirs, x=x)
        for ours, theirs in {
            "x.max(1)": "x.amax(1)",
            "x.min((0, 2), keepdim=True)": "x.amin((0, 2), keepdim=True)",
            "x.var(-1)": "x.var(-1, correction=0)",
            "x.std((0, 1), correction=1)": "x.std((0, 1))",
            "x.norm(1, 0)": None,
            "x.norm(3, -1, True)": None,
            "x.norm(inf, 1)": None,
        }.items()
        for x in (BLOCK, STRIDED)
    ]
    + [Case("x.prod(1)", x=[[0.0, 2.0, 3.0], [0.0, 0.0, 5.0]], order=1)]
    + [Case("x.norm()", x=[0.0, 0.0], order=1), Case("x.logsumexp(1)", x=ODD, order=0)]
)

test_dtypes_and_positions = compare(
    [
        Case(e, x=x)
        for e in ("x.sum()", "x.prod(0)", "x.max()", "x.min()", "x.any(0) > 0", "x.all(1) > 0")
        for x in (bools(3, 5), ints(3, 5, low=0, high=255, dtype=torch.uint8), ints(3, 5))
    ]
    + [Case(e, x=EMPTY) for e in ("x.any(1)", "x.all()", "x.argmax(0)")]
    + [Case("x.mean()", "x.float().mean()", x=ints(37))]
    + [
        Case(e, order=1, x=floats(4099, low=0, dtype=torch.float16))
        for e in ("x.sum()", "x.mean()")
    ]
    + [
        Case(f"x.{name}({axis})", x=x)
        for name in ("argmax", "argmin")
        for axis in ("None", "0", "-1, True")
        for x in (ints(5, 37), STRIDED, floats(), ODD)
    ]
)

test_scans = compare(
    [Case("x.cumsum(0)", x=x) for x in [*layouts(), floats(1031, 2)]]
    + [Case("x.cumsum(-1)", x=x) for x in (BLOCK, bools(67), ints(2, 9001))]
    + [Case("x.cumprod(-1)", x=x) for x in [*layouts(low=0.7, high=1.4), ints(5)]]
    + [Case("x.cumsum(0)", order=0, x=[1.0] * 20 + [inf] + [1.0] * 20 + [nan, 1.0])]
)

test_sorting = compare(
    [Case("x.sort()", "x.sort(stable=True)", order=1, x=x) for x in [*layouts(), ODD, bools(9)]]
    + [
        Case("x.sort(0, True)", "x.sort(dim=0, descending=True, stable=True)", order=1, x=x)
        for x in (floats(131, 3), ints(1031), ODD, floats(0, 2), floats(67, dtype=torch.float64))
    ]
    + [Case("x.argsort()", "x.argsort(stable=True)", x=[0.0, -0.0, 0.0, -1.0, nan, -inf])]
    + [Case(f"x.topk({k})", order=1, x=floats(2, 521)) for k in (0, 1, 5, 300)]
    + [Case("x.topk(2, 1, largest=False)", x=STRIDED)]
)

WEIGHTS = {"w": floats(37), "b": floats(37)}
CHANNELS = {"w": floats(6), "b": floats(6)}
test_normalization = compare(
    [Case(f"x.{name}(-1)", x=x) for name in ("softmax", "log_softmax") for x in layouts()]
    + [Case(f"x.{name}(dim=1)", x=x) for name in ("softmax", "log_softmax") for x in (BLOCK, EMPTY)]
    + [Case(f"x.{name}(1)", order=0, x=ODD) for name in ("softmax", "log_softmax")]
    + [Case("x.softmax(-1)", order=0, x=floats(3, 37, dtype=torch.bfloat16))]
    + [
        Case("x.layer_norm(37, w, b)", "F.layer_norm(x, (37,), w, b)", x=x, **WEIGHTS)
        for x in (BLOCK, floats(2, 37, strided=True), floats(0, 37))
    ]
    + [
        Case("x.layer_norm((5, 7))", "F.layer_norm(x, (5, 7))", x=STRIDED),
        Case("x.rms_norm(37, w)", "F.rms_norm(x, (37,), w, 1e-6)", x=BLOCK, w=floats(37)),
        Case("x.normalize()", "F.normalize(x)", x=STRIDED),
        Case("x.group_norm(2, w, b)", "F.group_norm(x, 2, w, b)", x=floats(3, 6, 5), **CHANNELS),
        Case(
            "x.batch_norm(x.mean((0, 2)), x.var((0, 2)), w, b)",
            "F.batch_norm(x, None, None, w, b, True)",
            x=floats(3, 6, 5),
            **CHANNELS,
        ),
    ]
)
