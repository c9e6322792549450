"""Convolution: padding, sliding windows, and a product summed over channels and taps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, Self

from uopc.ir import Ops, UOp, WindowArg
from uopc.ir.sizes import Size, equal, hint
from uopc.tensor.ops.alignment import common_dtype, respelled, same_shape, total_dtype
from uopc.tensor.ops.arguments import Sizes, given, one_of, per_axis
from uopc.tensor.ops.axes import along, inward, moved, outward
from uopc.tensor.ops.base import Operand, TensorBase
from uopc.tensor.ops.products import contracted

_Sizes = tuple[int, ...]

# The gradient of `_spread` is a product with the input channels among its results. With fewer than
# these it cannot fill a register tile, and that of `_gathered` is faster, unless the
# groups leave that one no tile either.
_MIN_TURNED_INPUTS: Final = 8


def _batched(name: str, x: UOp, w: UOp, rank: int, groups: int, turned: bool = False) -> UOp:
    """`x` with a batch axis, once it suits a weight for `_gathered`, or if `turned` `_spread`."""
    if len(w.shape) != rank + 2 or len(x.shape) not in (rank + 1, rank + 2) or 0 in w.shape[2:]:
        wanted = f"an input of {rank + 1} or {rank + 2} axes and a weight of {rank + 2}"
        raise ValueError(f"{name}: needs {wanted}, got {x.shape} and {w.shape}")
    channels = w.shape[0] // groups * groups if turned else w.shape[1] * groups
    if not equal(x.shape[-rank - 1], channels) or w.shape[0] % groups:
        raise ValueError(
            f"{name}: channels differ, input {x.shape}, weight {w.shape}, groups={groups}"
        )
    images = x if len(x.shape) == rank + 2 else x.reshape((1, *x.shape))
    return respelled(images, (images.shape[0], channels, *images.shape[2:]))


def _in_groups(w: UOp, groups: int) -> UOp:
    """`w` with its first size written as a multiple of `groups`, which it is."""
    return respelled(w, (w.shape[0] // groups * groups, *w.shape[1:]))


def _finished(name: str, total: UOp, x: UOp, w: UOp, bias: tuple[UOp, ...]) -> UOp:
    """The sums with their bias, in the result's dtype, and with a batch axis only if `x` has."""
    if bias:
        if not same_shape(bias[0].shape, total.shape[1:2]):
            raise ValueError(f"{name}: the bias {bias[0].shape} does not suit the weight {w.shape}")
        total = total + along(
            respelled(bias[0], total.shape[1:2]).cast(total.dtype), 1, total.shape
        )
    dtype = total_dtype(common_dtype(name, x, w, *bias))
    return total.cast(dtype).reshape(total.shape[-len(x.shape) :])


def _gathered(images: UOp, w: UOp, stride: _Sizes, dilation: _Sizes, groups: int) -> UOp:
    """Each output is the product of a window and a filter, for `w` of (C_out, C / groups, ...)."""
    rank, batch, (outputs, inputs, *taps) = len(stride), images.shape[0], w.shape
    for k in range(rank):
        images = images.window(2 + k, taps[k], stride[k], dilation[k])
    places = images.shape[2 : 2 + rank]
    # Both operands get the axes (batch, group, output, *places, input, *taps).
    windows = images.reshape((batch, groups, 1, inputs, *places, *taps))
    windows = windows.permute([0, 1, 2, *range(4, 4 + rank), 3, *range(4 + rank, 4 + 2 * rank)])
    filters = w.reshape((1, groups, outputs // groups, *[1] * rank, inputs, *taps))
    return contracted(windows, filters, 1 + rank, w.dtype).reshape((batch, outputs, *places))


def _spread(images: UOp, w: UOp, stride: _Sizes, dilation: _Sizes, groups: int) -> UOp:
    """Each input adds its multiple of a filter to a window, for `w` of (C, C_out / groups, ...)."""
    rank, (batch, inputs, *places), (outputs, *taps) = len(stride), images.shape, w.shape[1:]
    # Both operands get the axes (batch, group, output, *places, *taps, input).
    ones, order = [1] * rank, [0, 1, *range(3, 4 + 2 * rank), 2]
    images = images.reshape((batch, groups, inputs // groups, 1, *places, *ones)).permute(order)
    filters = w.reshape((1, groups, inputs // groups, outputs, *ones, *taps)).permute(order)
    total = contracted(images, filters, 1, w.dtype)
    total = total.reshape((batch, groups * outputs, *places, *taps))
    for k in reversed(range(rank)):
        length = (places[k] - 1) * stride[k] + (taps[k] - 1) * dilation[k] + 1
        total = UOp(Ops.UNWINDOW, (total,), WindowArg(2 + k, length, stride[k], dilation[k]))
    return total


def _turned(w: UOp, groups: int) -> UOp:
    """The filters with which `_spread` computes what `_gathered` does with `w`, at stride 1."""
    outputs, inputs, *taps = w.shape
    flipped = w.flip(range(2, len(w.shape))).reshape((groups, outputs // groups, inputs, *taps))
    return moved(flipped, 2, 1).reshape((groups * inputs, outputs // groups, *taps))


def _resized(images: UOp, margins: Sequence[tuple[Size, Size]]) -> UOp:
    """The images with margins of zeros. A negative one crops."""
    pairs = [(0, 0), (0, 0), *margins]
    images = images.pad(outward(pairs))
    return images.shrink(inward(images.shape, pairs))


def convolve(
    x: UOp,
    w: UOp,
    *bias: UOp,
    padding: _Sizes | None,
    stride: _Sizes,
    dilation: _Sizes,
    groups: int,
) -> UOp:
    name = f"conv{len(stride)}d"
    images, (_, inputs, *taps) = _batched(name, x, w, len(stride), groups), w.shape
    reach = [(size - 1) * gap for size, gap in zip(taps, dilation, strict=True)]
    margins = (
        [(n // 2, n - n // 2) for n in reach] if padding is None else [(n, n) for n in padding]
    )
    padded = _resized(images, margins)
    if any(n >= length for n, length in zip(reach, padded.shape[2:], strict=True)):
        raise ValueError(
            f"{name}: the weight {w.shape} is larger than the padded input {padded.shape}"
        )
    filters = _in_groups(w, groups).cast(common_dtype(name, x, w, *bias))
    total = _gathered(padded, filters, stride, dilation, groups)
    fills_tiles = hint(inputs) >= _MIN_TURNED_INPUTS or groups > 1
    if total.dtype.is_float and max(stride) == 1 and fills_tiles and 0 not in images.shape:
        # The same function in its other form, whose gradient is a plain convolution again.
        full = _spread(images, _turned(filters, groups), stride, dilation, groups)
        carrier = _resized(full, [(a - n, b - n) for (a, b), n in zip(margins, reach, strict=True)])
        total = UOp(Ops.DETACH, (total, carrier))
    return _finished(name, total, x, w, bias)


def convolve_transposed(
    x: UOp,
    w: UOp,
    *bias: UOp,
    padding: _Sizes,
    stride: _Sizes,
    dilation: _Sizes,
    groups: int,
    extra: _Sizes,
) -> UOp:
    name = f"conv_transpose{len(stride)}d"
    images = _batched(name, x, w, len(stride), groups, turned=True)
    if any(n >= max(step, gap) for n, step, gap in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"{name}: output_padding {extra} must be below the stride or the dilation")
    margins = [(-cut, n - cut) for cut, n in zip(padding, extra, strict=True)]
    if all(images.shape[2:]):
        filters = _in_groups(w, groups).cast(common_dtype(name, x, w, *bias))
        full = _spread(images, filters, stride, dilation, groups)
        if all(n + sum(pair) > 0 for n, pair in zip(full.shape[2:], margins, strict=True)):
            return _finished(name, _resized(full, margins), x, w, bias)
    raise ValueError(f"{name}: the input {x.shape} and padding {padding} leave no output")


class Convolution(TensorBase):
    """Cross-correlation over the last axes of (batch, channels, ...). The batch is optional."""

    __slots__ = ()

    def _convolve(
        self,
        rank: int,
        operands: Sequence[Operand],
        padding: Sizes | str,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
        *output_padding: Sizes,
    ) -> Self:
        """With an `output_padding`, it is the transposed convolution."""
        name = f"conv_transpose{rank}d" if output_padding else f"conv{rank}d"
        steps = per_axis(name, "stride", stride, rank, 1)
        if not isinstance(padding, str) or output_padding:
            margins = per_axis(name, "padding", padding, rank, 0)
        elif one_of(name, "padding", padding, "same", "valid") == "valid":
            margins = (0,) * rank
        elif max(steps) == 1:
            margins = None
        else:
            raise ValueError(f"{name}: padding='same' needs a stride of 1, got {stride}")
        gaps = per_axis(name, "dilation", dilation, rank, 1)
        (groups,) = per_axis(name, "groups", groups, 1, 1)
        static = {"padding": margins, "stride": steps, "dilation": gaps, "groups": groups}
        if not output_padding:
            return self._apply(convolve, *operands, **static)
        extra = per_axis(name, "output_padding", output_padding[0], rank, 0)
        return self._apply(convolve_transposed, *operands, extra=extra, **static)

    def conv1d(
        self,
        w: Operand,
        b: Operand | None = None,
        padding: Sizes | str = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Self:
        """`conv2d` in one dimension: (N, C, L) with `w` of shape (C_out, C / groups, k)."""
        return self._convolve(1, (w, *given(b)), padding, stride, dilation, groups)

    def conv2d(
        self,
        w: Operand,
        b: Operand | None = None,
        padding: Sizes | str = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Self:
        """(N, C, H, W) with `w` of shape (C_out, C / groups, kh, kw) and `b` of (C_out,).

        The result is (N, C_out, H', W'), where
        H' = (H + 2 * padding - dilation * (kh - 1) - 1) // stride + 1. Each setting is one number
        or one for each axis, and `padding`, which comes before `stride`, may be "same" or "valid".
        """
        return self._convolve(2, (w, *given(b)), padding, stride, dilation, groups)

    def conv3d(
        self,
        w: Operand,
        b: Operand | None = None,
        padding: Sizes | str = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Self:
        """`conv2d` in three dimensions, on (N, C, D, H, W)."""
        return self._convolve(3, (w, *given(b)), padding, stride, dilation, groups)

    def conv_transpose1d(
        self,
        w: Operand,
        b: Operand | None = None,
        padding: Sizes = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
        output_padding: Sizes = 0,
    ) -> Self:
        """`conv_transpose2d` in one dimension, on (N, C, L)."""
        return self._convolve(1, (w, *given(b)), padding, stride, dilation, groups, output_padding)

    def conv_transpose2d(
        self,
        w: Operand,
        b: Operand | None = None,
        padding: Sizes = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
        output_padding: Sizes = 0,
    ) -> Self:
        """The transpose of `conv2d`: (N, C, H, W) with `w` of shape (C, C_out / groups, kh, kw).

        H' = (H - 1) * stride - 2 * padding + dilation * (kh - 1) + output_padding + 1.
        """
        return self._convolve(2, (w, *given(b)), padding, stride, dilation, groups, output_padding)

    def conv_transpose3d(
        self,
        w: Operand,
        b: Operand | None = None,
        padding: Sizes = 0,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        groups: int = 1,
        output_padding: Sizes = 0,
    ) -> Self:
        """`conv_transpose2d` in three dimensions, on (N, C, D, H, W)."""
        return self._convolve(3, (w, *given(b)), padding, stride, dilation, groups, output_padding)
