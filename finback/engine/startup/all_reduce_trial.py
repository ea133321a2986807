"""The fused all-reduce beside NCCL's, replayed from graphs: does it agree, and which is faster?"""

import time
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from finback.distributed.groups import Groups
from finback.engine.runner.graphs import Graphs, Job
from finback.kernels.all_reduce.fused import FusedAllReduce, max_tokens
from finback.kernels.all_reduce.mailbox import Mailboxes
from finback.kernels.device import compile_only, is_gpu, load
from finback.kernels.norm import rms_norm
from finback.kernels.quant.fp8 import plain

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
CHECK_ROUNDS = 8
SUMS_PER_GRAPH = 50  # so that its launch adds little to each
TIMED_REPLAYS = 5
MAX_EXACT = 256  # bfloat16 holds every integer up to this
EPS = 1e-6


class Form(StrEnum):
    NCCL = "NCCL"
    ONE_SHOT = "one shot"
    TWO_SHOTS = "two shots"


# Microseconds for a sum and its norm, by tokens in rising order, and by the forms that hold them.
Timings = dict[int, dict[Form, float]]


class _Case(NamedTuple):
    """One form at one size, with tensors that its graphs can count on."""

    tokens: int
    form: Form
    x: Tensor
    residual: Tensor
    out: Tensor


class Trial:
    """Every rank of the replica must make the same calls. None leaves a call early."""

    def __init__(
        self, groups: Groups, mailboxes: Mailboxes, width: int, dtype: torch.dtype
    ) -> None:
        self._groups = groups
        self._mailboxes = mailboxes
        self._device = mailboxes.state.device
        self._weight = torch.ones(width, dtype=dtype, device=self._device)
        self._generator = torch.Generator(self._device).manual_seed(groups.tp.rank)
        one_shot_tokens = max_tokens(shots=1)
        self._fused = {
            Form.ONE_SHOT: FusedAllReduce(mailboxes, one_shot_tokens, one_shot_tokens),
            Form.TWO_SHOTS: FusedAllReduce(mailboxes, 0, max_tokens(shots=2)),
        }
        self._cases = [
            _Case(tokens, form, *self._weight.new_zeros(3, tokens, width))
            for tokens in TOKENS
            for form in Form
            if form == Form.NCCL or tokens <= self._fused[form].max_tokens
        ]
        self._checked = [case for case in self._cases if case.form != Form.NCCL]
        self._graphs = Graphs()
        if is_gpu(self._device):
            self._capture()

    def _capture(self) -> None:
        """No fused sum runs here, as a rank that is compiling would keep the others waiting."""
        with compile_only() as kernels:
            for case in self._cases:
                self._sum(case.form, case.x, case.residual)  # NCCL connects for each size
        load(kernels)
        # `capture` also runs its first job, which is NCCL's.
        self._graphs.capture([*map(self._timed_job, self._cases), self._check_job()])

    def _sum(self, form: Form, x: Tensor, residual: Tensor) -> Tensor:
        if form == Form.NCCL:
            return plain(rms_norm(self._groups.attn_tp.all_reduce(x), self._weight, EPS, residual))
        return plain(self._fused[form](x, self._weight, EPS, residual, 0))

    def _check_job(self) -> Job:
        return Job("check", self._run_checked)

    def _run_checked(self) -> None:
        """Sizes and forms follow each other with no pause, as they reuse each other's slots."""
        for case in self._checked:
            case.out.copy_(self._sum(case.form, case.x, case.residual))

    def _timed_job(self, case: _Case) -> Job:
        return Job((case.tokens, case.form), partial(self._repeat, case))

    def _repeat(self, case: _Case) -> None:
        for _ in range(SUMS_PER_GRAPH):
            self._sum(case.form, case.x, case.residual)

    def check(self) -> str | None:
        """What went wrong on this rank, if anything."""
        faults = [fault for _ in range(CHECK_ROUNDS) for fault in self._check_round()]
        if self._mailboxes.gave_up():
            return "another GPU's values never arrived"
        return next(iter(faults), None)

    def _check_round(self) -> list[str]:
        """The values are integers so small that NCCL's sums are exact too, in any order."""
        bound = MAX_EXACT // (self._mailboxes.ranks + 1)
        wanted = []
        for case in self._checked:
            case.x.random_(-bound, bound + 1, generator=self._generator)
            case.residual.random_(-bound, bound + 1, generator=self._generator)
            residual = case.residual.clone()
            wanted.append((self._sum(Form.NCCL, case.x.clone(), residual), residual))
        self._graphs.run(self._check_job())
        # The two norms may add their squares in different orders, and so round differently.
        rounding = torch.finfo(self._weight.dtype).eps
        return [
            f"the fused sum differed from NCCL's ({case.form}, a step of {case.tokens})"
            for case, (out, residual) in zip(self._checked, wanted, strict=True)
            if not (case.residual.equal(residual) and case.out.allclose(out, rounding, 0))
        ]

    def time(self) -> Timings:
        """The slowest rank's, so that all ranks choose alike."""
        own = [self._nanoseconds(case) for case in self._cases]
        timings: Timings = {tokens: {} for tokens in TOKENS}
        slowest = self._groups.tp.all_reduce_max(own, self._device)
        for case, nanoseconds in zip(self._cases, slowest, strict=True):
            timings[case.tokens][case.form] = nanoseconds / 1000
        return timings

    def _nanoseconds(self, case: _Case) -> int:
        """The best replay's. Ranks end each one together, so those after the first start level."""
        job = self._timed_job(case)
        times = []
        for _ in range(TIMED_REPLAYS):
            start = time.perf_counter_ns()
            self._graphs.run(job)
            torch.get_device_module(self._device).synchronize()
            times.append(time.perf_counter_ns() - start)
        return min(times) // SUMS_PER_GRAPH
