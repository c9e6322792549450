"""Einstein summation, as products of two operands at a time."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple, Self

from uopc.ir import DType, Ops, UOp
from uopc.ir.sizes import Size, equal, hint
from uopc.tensor.ops.alignment import common_dtype, joint_size, total_dtype, wide_dtype
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.ops.pieces import diagonal
from uopc.tensor.ops.products import contracted

_SUBSCRIPT: Final = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A value, and a label for each axis: a letter, or ".n" for the nth last axis of a `...`."""

    value: UOp
    labels: list[str]

    def arranged(self, order: Sequence[str]) -> UOp:
        """The value with an axis for each label of `order`, of size 1 where it has none."""
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        value = self.value.permute([self.labels.index(label) for label in order if label in sizes])
        return value.reshape([sizes.get(label, 1) for label in order])


def _labels(subscript: str, rank: int | None, spare: int = 0) -> list[str]:
    """The labels of an operand of `rank` axes, or of the result, whose `...` has `spare` axes."""
    if not (match := _SUBSCRIPT.fullmatch(subscript)):
        raise ValueError(f"{subscript!r} may hold only letters and one ...")
    before, dots, after = match.groups()
    if rank is not None:
        spare = rank - len(before) - len(after)
        if spare < 0 or (spare and not dots):
            raise ValueError(f"{subscript!r} does not name {rank} axes")
    return [*before, *[f".{n}" for n in range(spare if dots else 0, 0, -1)], *after]


def _parsed(equation: str, operands: Sequence[UOp]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(subscripts := left.split(",")) != len(operands):
        raise ValueError(f"there are {len(subscripts)} subscripts for {len(operands)} operands")
    terms = [_Term(x, _labels(text, len(x.shape))) for text, x in zip(subscripts, operands)]
    uses = Counter(label for term in terms for label in term.labels)
    if not arrow:
        single = [label for label in uses if uses[label] == 1 and label.isalpha()]
        right = "..." + "".join(sorted(single))
    wanted = _labels(right, None, sum(not label.isalpha() for label in uses))
    if len(set(wanted)) != len(wanted) or not uses.keys() >= set(wanted):
        raise ValueError(f"each letter of {right!r} must come from an operand, and appear once")
    return terms, wanted


def _sizes(terms: Sequence[_Term]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for value, labels in terms:
        for label, size in zip(labels, value.shape, strict=True):
            joint = joint_size(sizes.get(label, 1), size)
            if joint is None or not equal(size, value.shape[labels.index(label)]):
                raise ValueError(f"the sizes of {label if label.isalpha() else '...'} differ")
            sizes[label] = joint
    return sizes


def _alone(term: _Term, needed: set[str], dtype: DType) -> _Term:
    """A term with its diagonals taken, and summed over the labels that nothing else needs."""
    value, labels = term
    for label in dict.fromkeys(labels):
        while len(axes := [axis for axis, each in enumerate(labels) if each == label][:2]) == 2:
            value = diagonal(value, *axes)
            labels = [each for axis, each in enumerate(labels) if axis not in axes] + [label]
    kept = [label for label in labels if label in needed]
    summed = [label for label in labels if label not in needed]
    value = _Term(value.cast(wide_dtype(dtype)), labels).arranged(kept + summed)
    return _Term(value.reduce(Ops.ADD, len(summed)) if summed else value, kept)


def _einsum(*operands: UOp, equation: str) -> UOp:
    try:
        terms, wanted = _parsed(equation, operands)
        sizes = _sizes(terms)
    except ValueError as error:
        shapes = ", ".join(str(x.shape) for x in operands)
        raise ValueError(f"einsum: {error}, in {equation!r} of {shapes}") from None
    dtype = common_dtype("einsum", *operands)

    def needed(*besides: int) -> set[str]:
        others = [term.labels for k, term in enumerate(terms) if k not in besides]
        return set(wanted).union(*others)

    def labels_of(pair: tuple[int, int]) -> list[str]:
        return list(dict.fromkeys(terms[pair[0]].labels + terms[pair[1]].labels))

    terms = [_alone(term, needed(k), dtype) for k, term in enumerate(terms)]
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        pair = min(pairs, key=lambda pair: math.prod(hint(sizes[x]) for x in labels_of(pair)))
        labels, later = labels_of(pair), needed(*pair)
        kept = [x for x in dict.fromkeys(wanted + labels) if x in later and x in labels]
        summed = [label for label in labels if label not in later]
        a, b = (terms[k].arranged(kept + summed) for k in pair)
        terms = [term for k, term in enumerate(terms) if k not in pair]
        terms.append(_Term(contracted(a, b, len(summed), dtype), kept))
    result = terms[0].arranged(wanted)
    only_moves = len(operands) == 1 and set(wanted) == sizes.keys()
    return result.cast(dtype if only_moves else total_dtype(dtype))


class Einsum(TensorBase):
    """`Tensor.einsum`."""

    __slots__ = ()

    @classmethod
    def einsum(cls, equation: str, *operands: Self) -> Self:
        """The sum of products that `equation` describes, as in `"bij,bjk->bik"`.

        Letters that the result lacks are summed over, one that an operand repeats takes a diagonal,
        and `...` stands for axes that broadcast. Without `->`, the result has the letters that
        appear once, in alphabetical order. The cheapest pair of operands is multiplied first.
        """
        are_tensors = operands and all(isinstance(x, TensorBase) for x in operands)
        if not (isinstance(equation, str) and are_tensors):
            raise TypeError(
                "einsum: takes an equation and tensors, as in Tensor.einsum('ij->ji', x)"
            )
        return operands[0]._apply(_einsum, *operands[1:], equation=equation)
