"""Fits grids with torch's own operators, on other devices and in long groups. csrc/cpu/fit.h explains the steps."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Offsets = Literal["shifts", "zero_points", "middle"]
_INERTIA = 1e-7
_TINY = 1e-30


class Search(NamedTuple):
    shares: Tensor  # This has a row for each group, which adds up to 1.
    starts: tuple[float, ...]
    steps: int
    bits: int
    offsets: Offsets


def fit_with_torch(grouped: Tensor, search: Search) -> Tensor:
    """Return the scales, the shifts of the values without their means, and the means, each as [rows, groups, 1]."""
    groups = _Groups(grouped, search)
    best = groups.spanning(1)
    for share in search.starts:
        fit = groups.spanning(share)
        for _ in range(search.steps):
            fit = groups.step(fit)
            is_better = fit.gain > best.gain
            best = _Fit(*(new.where(is_better, old) for new, old in zip(fit, best, strict=True)))
    return torch.stack([best.scale + groups.mean * 0, best.shift, groups.mean])


class _Fit(NamedTuple):
    scale: Tensor
    shift: Tensor
    gain: Tensor


class _Groups:
    def __init__(self, grouped: Tensor, search: Search) -> None:
        self._search = search
        self._top = 2**search.bits - 1
        values = grouped.float()
        self.mean = _total(values * search.shares)
        self._values = values - self.mean
        low = values.amin(2, keepdim=True)
        high = values.amax(2, keepdim=True)
        if search.offsets != "shifts":
            low = low.clamp(max=0)
            high = high.clamp(min=0)
        if search.offsets == "middle":
            high = high.maximum(-low)
            low = -high
        self._low = low - self.mean
        self._span = high - low

    def spanning(self, share: float) -> _Fit:
        scale = self._span * share / self._top
        shift = -(self._low + self._span * ((1 - share) / 2))
        if self._search.offsets != "shifts":
            shift = self._zero_point(scale, shift) * scale + self.mean
        return _Fit(scale, shift, torch.full_like(scale, -torch.inf))

    def step(self, fit: _Fit) -> _Fit:
        inverse = fit.scale.clamp(min=_TINY).reciprocal_()
        position = fit.shift * inverse
        middle = position.clamp(0, self._top).round_()
        codes = torch.addcmul(position - middle, self._values, inverse).clamp_(-middle, self._top - middle).round_()
        weighted = codes * self._search.shares
        total = _total(weighted)
        variance = (_total(codes.mul_(weighted)) - total.square()).clamp_(min=0) + _INERTIA
        covariance = _total(weighted.mul_(self._values)) + _INERTIA * fit.scale
        mean_code = total + middle
        scale = (covariance / variance).clamp_(min=0).minimum(self._span)
        if self._search.offsets == "shifts":
            return _Fit(scale, scale * mean_code, scale * covariance)
        zero_point = self._zero_point(scale, scale * mean_code)
        distance = mean_code - zero_point
        product = covariance + distance * self.mean
        scale = (product / (variance + distance.square())).clamp_(min=0)
        return _Fit(scale, zero_point * scale + self.mean, scale * product - self.mean.square())

    def _zero_point(self, scale: Tensor, shift: Tensor) -> Tensor:
        if self._search.offsets == "middle":
            return torch.full_like(scale, (self._top + 1) // 2)
        return ((shift - self.mean) / scale.clamp(min=_TINY)).clamp_(0, self._top).round_()


def _total(values: Tensor) -> Tensor:
    return values.sum(2, keepdim=True)
