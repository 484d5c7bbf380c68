"""The network in PyTorch: its forward pass, its loss and its optimiser. Only training imports this."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from atlasfuse.core.scores import ABSTAIN
from atlasfuse.core.volume import Array
from atlasfuse.errors import log
from atlasfuse.learn.network.model import EPSILON, NORMS, Convolution, Plan, folded
from atlasfuse.learn.network.patches import Example
from atlasfuse.learn.network.prior import MOST, odds

_KERNEL_RATE, _KERNEL_DECAY, _MOMENTUM = 0.02, 0.1, 0.9
_OTHER_RATE, _SQUARES_MOMENTUM = 0.015, 0.99
_SCORES = 2_500_000  # voxels times classes in one loss; beyond that, only some voxels count


class Learner:
    """Weights that learn. `state` holds them and the optimiser's averages, under the names of `arrays`."""

    def __init__(self, plan: Plan, state: Mapping[str, Array]) -> None:
        self.plan = plan
        self.device, self.precision = _hardware()
        self.state = {name: self._tensor(array) for name, array in state.items()}
        self.learnt = [name for name, _ in plan.shapes() if not name.endswith((".mean", ".variance"))]
        for name in self.learnt:
            for average in ("momentum",) if name.endswith(".kernel") else ("momentum", "squares"):
                self.state.setdefault(f"{name}.{average}", torch.zeros_like(self.state[name]))
            self.state[name].requires_grad_()

    def arrays(self) -> dict[str, Array]:
        return {name: tensor.detach().cpu().numpy().copy() for name, tensor in self.state.items()}

    def learn(self, examples: Example, step: int, rate: float, settled: bool) -> float:
        """One step, at a share of the full learning rate. Returns the loss."""
        hints = self.hints(examples.candidates, examples.shares) if self.plan.guided else None
        features = self.features(examples.image, settled, hints)
        losses = (self._loss(group, features, examples, step) for group in range(len(self.plan.classes)))
        loss = torch.stack(list(losses)).mean()
        gradients = torch.autograd.grad(loss, [self.state[name] for name in self.learnt])
        with torch.no_grad():
            # One odd batch must not steer the many steps that remember it.
            scale = 1 / torch.nn.utils.get_total_norm(gradients).clamp(min=1)
            for name, gradient in zip(self.learnt, gradients, strict=True):
                update = self._muon if name.endswith(".kernel") else self._adam
                update(name, gradient * scale, step, rate)
        return loss.item()

    def hints(self, candidates: Array, shares: Array) -> Tensor:
        """What the (N, G, Z, Y, X, K) priors add to the second level."""
        z, y, x = self.plan.levels[1].enter.stride
        parts = []
        for group, classes in enumerate(self.plan.classes):
            codes, own = (each[:, group, ::z, ::y, ::x] for each in (candidates, shares))
            dense = torch.zeros((own[..., 0].size, classes), device=self.device)
            dense.scatter_add_(
                1, self._indices(codes).flatten(0, 3), self._tensor(own.reshape(len(dense), -1))
            )
            parts.append(dense @ self.state[f"hint{group}.matrix"])
        return sum(parts[1:], parts[0]).to(self.precision).view(*own.shape[:4], -1).permute(0, 4, 1, 2, 3)

    def features(self, images: Array, settled: bool, hints: Tensor | None = None) -> Tensor:
        """(voxels, features) of (N, C, Z, Y, X) images. Once settled, it normalises as on a target."""
        levels, skips = self.plan.levels, []
        x = self._tensor(images).to(self.precision)
        for number, level in enumerate(levels):
            x = self._convolve(x, level.enter, settled)
            x = self._convolve(x + hints if number == 1 and hints is not None else x, level.encode, settled)
            skips.append(x)
        for number, level in reversed(list(enumerate(levels))):
            x = self._convolve(x, level.decode, settled)
            if number:
                kernel = self.state[f"{level.rise}.kernel"].to(self.precision)
                x = functional.conv_transpose3d(x, kernel, stride=level.enter.stride) + skips[number - 1]
        return x.permute(0, 2, 3, 4, 1).flatten(0, 3)

    def _tensor(self, array: Array) -> Tensor:
        layout = torch.channels_last_3d if array.ndim == 5 else torch.contiguous_format
        # Unlike `contiguous`, this also marks a tensor of one channel as having its channels last.
        tensor = torch.empty(array.shape, dtype=torch.float32, device=self.device, memory_format=layout)
        return tensor.copy_(torch.tensor(array))

    def _indices(self, codes: Array) -> Tensor:
        return torch.from_numpy(codes.astype(np.int64, "C")).to(self.device)

    def _convolve(self, x: Tensor, layer: Convolution, settled: bool) -> Tensor:
        padding = layer.depth // 2, 1, 1
        if x.shape[2] == 2 and layer.depth == 3:
            # In sixteen bits, oneDNN's gradient of a kernel is garbage if it has to pad exactly two slices.
            x, padding = functional.pad(x, (0, 0, 0, 0, 1, 1)), (0, 1, 1)
        if settled:
            kernel, bias = (part.to(self.precision) for part in folded(self.state, layer.name))
            return functional.conv3d(x, kernel, bias, layer.stride, padding).relu_()
        gain, bias, mean, variance = (self.state[f"{layer.name}.{part}"] for part in NORMS)
        kernel = self.state[f"{layer.name}.kernel"].to(self.precision)
        x = functional.conv3d(x, kernel, None, layer.stride, padding)
        return functional.batch_norm(x, mean, variance, gain, bias, True, 0.05, EPSILON).relu_()

    def _loss(self, group: int, features: Tensor, examples: Example, step: int) -> Tensor:
        """Cross-entropy, plus 1 less the soft Dice of the structures in the batch."""
        classes = self.plan.classes[group]
        codes, undrawn = examples.codes[:, group], examples.undrawn[:, group, :classes]
        every = math.ceil(codes.size * classes / _SCORES) | 1  # odd, so as not to keep step with the strides
        chosen = slice(step % every, None, every)
        patches, codes = np.arange(codes.size)[chosen] // codes[0].size, codes.ravel()[chosen]
        known = self._tensor(codes != ABSTAIN)
        truth = self._indices(np.where(codes == ABSTAIN, 0, codes))
        matrix, bias = self.state[f"head{group}.matrix"], self.state[f"head{group}.bias"]
        # With the classes first, the softmax runs along whole vectors of voxels.
        logits = torch.addmm(bias[:, None], matrix, features[chosen].float().T)
        if self.plan.guided:
            candidates, shares = (
                each[:, group].reshape(-1, MOST)[chosen].T for each in (examples.candidates, examples.shares)
            )
            logits = logits.scatter_add(0, self._indices(candidates), self._tensor(np.log(odds(shares))))
        logs = logits.log_softmax(0)
        drawn, right = logs.exp() @ known, logs.gather(0, truth[None])[0]
        if undrawn.any():  # in the background, a structure that was never drawn is as right as none
            rows = np.flatnonzero(undrawn.any(0))
            excused = torch.tensor(undrawn.T[rows][:, patches] & (codes == 0), device=self.device)
            index = torch.tensor(rows, device=self.device)
            hidden = logs[index].masked_fill(~excused, -1e4)
            right = torch.logaddexp(right, hidden.logsumexp(0))
            drawn = drawn.index_add(0, index, -hidden.exp().sum(1))
        sizes = torch.zeros_like(bias).scatter_add(0, truth, known)[1:]
        overlaps = torch.zeros_like(bias).scatter_add(0, truth, right.exp() * known)[1:]
        missed = (1 - (2 * overlaps + 1) / (drawn[1:] + sizes + 1)) * (sizes > 0)
        return missed.sum() / (sizes > 0).sum().clamp(min=1) - right @ known / known.sum().clamp(min=1)

    def _muon(self, name: str, gradient: Tensor, step: int, rate: float) -> None:
        """Nesterov momentum with its singular values brought near 1 (Jordan et al., 2024)."""
        momentum = self.state[f"{name}.momentum"].lerp_(gradient, 1 - _MOMENTUM)
        ahead = gradient.lerp(momentum, _MOMENTUM).permute(0, 2, 3, 4, 1)
        x = ahead.flatten(1)
        x = (x / (x.norm() + 1e-12)).to(self.precision)
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        update = x.view(ahead.shape).permute(0, 4, 1, 2, 3)
        self.state[name].mul_(1 - rate * _KERNEL_RATE * _KERNEL_DECAY).sub_(update, alpha=rate * _KERNEL_RATE)

    def _adam(self, name: str, gradient: Tensor, step: int, rate: float) -> None:
        momentum = self.state[f"{name}.momentum"].lerp_(gradient, 1 - _MOMENTUM)
        squares = self.state[f"{name}.squares"].lerp_(gradient * gradient, 1 - _SQUARES_MOMENTUM)
        correction = math.sqrt(1 - _SQUARES_MOMENTUM ** (step + 1)) / (1 - _MOMENTUM ** (step + 1))
        self.state[name].addcdiv_(momentum, squares.sqrt() + 1e-9, value=-rate * _OTHER_RATE * correction)


@contextmanager
def running_on(threads: int) -> Iterator[None]:
    """Set PyTorch up for training, and put it back afterwards."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # tiny probabilities would slow a processor many times over
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


def _hardware() -> tuple[torch.device, torch.dtype]:
    """A GPU if there is one. Sixteen bits are faster where a processor has them, and far slower if not."""
    if torch.cuda.is_available():
        try:  # PyTorch also lists a card that is too old for it, or that is full
            functional.conv3d(*torch.ones((2, 1, 1, 3, 3, 3), device="cuda")).item()
            return torch.device("cuda"), torch.float32
        except (RuntimeError, AssertionError) as error:
            log.warning("The GPU cannot be used, so the processor trains: %s", str(error).partition("\n")[0])
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.device("cpu"), torch.bfloat16 if native else torch.float32
