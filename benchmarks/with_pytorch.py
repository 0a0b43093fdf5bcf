"""The PyTorch peers: eager, channels-last, compiled, and either of the last two as a CUDA graph."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
import torch.nn.functional as F
from cases import ADAM, RATE, Case
from contestant import TRIAL_STEPS, Contestant, Trial
from lowering import adam, has_convolutions, kind, lower
from torch import Tensor

from gpunet.backend.base import Array
from gpunet.core.network import Stage
from gpunet.layers.activations import ScaledTanh
from gpunet.layers.pooling import Pooling
from gpunet.losses import Map

Tensors = dict[str, Tensor]
Step = Callable[..., Tensor]
Operation = Callable[[Tensors, Tensor], Tensor]

DEVICES = {"cpu": "cpu", "gpu": "cuda"}
AMPLITUDE, STEEPNESS = ScaledTanh.AMPLITUDE, ScaledTanh.STEEPNESS
ACTIVATIONS = {
    None: lambda a: a,
    "relu": torch.relu_,
    "scaled_tanh": lambda a: AMPLITUDE * torch.tanh_(STEEPNESS * a),
}


def start(device: str, one_thread: bool, tf32: bool) -> str:
    torch.set_flush_denormal(True)  # before the first thread starts, so that all inherit it
    if one_thread:
        torch.set_num_threads(1)
    if device == "cpu":
        return f"{torch.__version__}, {torch.get_num_threads()} thread(s)"
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    return f"{torch.__version__} on {torch.cuda.get_device_name()}"


def product(matrix: Array, device: str) -> Callable[[], object]:
    a = torch.tensor(matrix, device=DEVICES[device])
    return lambda: float((a @ a)[0, 0])


def build(case: Case, method: str) -> Contestant:
    return (Training if case.task == "train" else Inference)(case, method)


def clear() -> None:
    """Forget the last case's graphs, whose guards every call would otherwise try first."""
    torch.compiler.reset()


class Peer(Contestant):
    def __init__(self, case: Case, method: str) -> None:
        (self.network, parameters), self.device = case.for_peers(), DEVICES[case.device]
        self.channels_last = method != "eager" or not has_convolutions(self.network)
        lowered = lower(self.network, parameters, self.channels_last)
        self.weights = {name: self.put(value) for name, value in lowered.weights.items()}
        constants = {name: self.put(value) for name, value in lowered.constants.items()}
        if case.task == "infer":  # the weights already hold the zeros
            constants = {name: value for name, value in constants.items() if ".mask" not in name}
        self.layers = [
            (
                _pooling(stage, "compile" in method)
                if isinstance(stage.layer, Pooling)
                else _operation(stage, constants, self.channels_last),
                ACTIVATIONS[stage.layer.activation],
            )
            for stage in self.network.stages
        ]
        self.batches = [tuple(map(self.put, pair)) for pair in zip(*case.prepared(), strict=True)]
        self.wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None

    def put(self, array: Array) -> Tensor:
        tensor = torch.tensor(array, device=self.device)
        last = self.channels_last and tensor.ndim == 4
        return tensor.to(memory_format=torch.channels_last) if last else tensor

    def forward(self, weights: Tensors, x: Tensor) -> Tensor:
        for operation, activation in self.layers:
            x = activation(operation(weights, x))
        return x

    def compiled(self, function: Step, freezing: bool = False) -> Step:
        """On a CPU the calls between kernels are C++ too; on a GPU a graph does that job."""
        options = {"cpp_wrapper": self.device == "cpu", "freezing": freezing}
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)


class Inference(Peer):
    def __init__(self, case: Case, method: str) -> None:
        super().__init__(case, method)
        # Parameters are what freezing turns into constants and packs for the convolution library.
        self.weights = {name: torch.nn.Parameter(w, False) for name, w in self.weights.items()}
        self.call: Step = lambda x: self.forward(self.weights, x)
        if "compile" in method:
            with torch._inductor.config.patch(freezing=True), torch.inference_mode():
                self.call = self.compiled(self.call, freezing=True)
                self.call(self.batches[0][0])
        if "graphs" in method:
            with torch.inference_mode():
                self.call = _captured(self.call, self.batches[0][:1])

    @torch.inference_mode()
    def trial(self) -> Trial:
        return Trial(self.call(self.batches[0][0]).cpu().numpy())

    @torch.inference_mode()
    def run(self, steps: int) -> None:
        for x, _ in islice(cycle(self.batches), steps):
            self.call(x)
            self.wait()


class Training(Peer):
    def __init__(self, case: Case, method: str) -> None:
        super().__init__(case, method)
        self.criterion = case.recipe.loss
        initial = {name: weight.clone() for name, weight in self.weights.items()}
        self.step, state = self._whole_step() if "compile" in method else self._autograd_step()
        if "graphs" in method:
            self.step = _captured(self.step, self.batches[0])
            with torch.no_grad():  # undo the steps that capturing took
                for tensor in state():
                    tensor.zero_()
                for name, weight in self.weights.items():
                    weight.copy_(initial[name])

    def loss(self, weights: Tensors, x: Tensor, labels: Tensor) -> Tensor:
        scores = self.forward(weights, x)
        if isinstance(self.criterion, Map):
            scores = F.pad(-self.criterion.scale * scores, (0, 1), value=-self.criterion.j)
        return F.cross_entropy(scores, labels)

    def _autograd_step(self) -> tuple[Step, Callable[[], list[Tensor]]]:
        """The step, and a way to the optimizer's state."""
        optimizer = torch.optim.AdamW(
            [weight.requires_grad_() for weight in self.weights.values()],
            RATE,
            (ADAM.beta1, ADAM.beta2),
            ADAM.epsilon,
            ADAM.decay,
            fused=True,
            capturable=self.device == "cuda",
        )

        def step(x: Tensor, labels: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = self.loss(self.weights, x, labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, lambda: [each for own in optimizer.state.values() for each in own.values()]

    def _whole_step(self) -> tuple[Step, Callable[[], list[Tensor]]]:
        """Both passes and the update as one compiled graph, with no autograd at run time."""
        means, squares = ({n: torch.zeros_like(w) for n, w in self.weights.items()} for _ in "mv")
        count = torch.zeros((), device=self.device)

        def step(x: Tensor, labels: Tensor) -> Tensor:
            gradients, loss = torch.func.grad_and_value(self.loss)(self.weights, x, labels)
            count.add_(1)
            for name, gradient in gradients.items():
                w, m, v = self.weights[name], means[name], squares[name]
                new_w, new_m, new_v = adam(w, gradient, m, v, count, torch.sqrt)
                w.copy_(new_w)
                m.copy_(new_m)
                v.copy_(new_v)
            return loss

        return self.compiled(step), lambda: [count, *means.values(), *squares.values()]

    def arranged(self, parameters: Mapping[str, Array]) -> Mapping[str, Array]:
        return lower(self.network, parameters, self.channels_last).weights

    def trial(self) -> Trial:
        losses = np.array([self.step(*self.batches[0]).item() for _ in range(TRIAL_STEPS)])
        after = {name: w.detach().cpu().numpy().copy() for name, w in self.weights.items()}
        return Trial(losses, after=after)

    def run(self, steps: int) -> None:
        for x, labels in islice(cycle(self.batches), steps):
            self.step(x, labels)
        self.wait()


def _operation(stage: Stage, constants: Tensors, channels_last: bool) -> Operation:
    """A layer without its activation, on (N, C, H, W) or (N, units)."""
    operation, name = kind(stage), stage.name
    weight, bias, mask = f"{name}.weight", f"{name}.bias", constants.get(f"{name}.mask")
    if operation == "conv":
        geometry = stage.layer.geometry(stage.input)
        conv = partial(F.conv2d, stride=geometry.stride, padding=geometry.before)
        return lambda w, x: conv(x, w[weight] if mask is None else w[weight] * mask, w.get(bias))
    if operation == "batchnorm":
        return lambda w, x: F.batch_norm(x, None, None, w[weight], w[bias], training=True)
    if operation == "local":
        return partial(_local, weight, bias, constants[f"{name}.windows"], stage.output)
    if operation == "rbf":
        centres, norms = constants[f"{name}.centres"], constants[f"{name}.norms"]
        return lambda w, x: torch.addmm(norms, x, centres.T, alpha=-2) + (x * x).sum(1, True)
    if len(stage.input) == 1 or stage.input[1:] == (1, 1):
        return lambda w, x: F.linear(x, w[weight], w[bias])
    order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
    return lambda w, x: F.linear(x.permute(order).flatten(1), w[weight], w[bias])


def _pooling(stage: Stage, compiled: bool) -> Operation:
    """Eager PyTorch is fastest with its pooling kernels, and the compiler with a reduction."""
    if kind(stage) == "globalavgpool":
        return lambda w, x: x.mean((2, 3))
    (maps, rows, columns), (down, across) = stage.output, stage.layer.window(stage.input)
    weight, bias = f"{stage.name}.weight", f"{stage.name}.bias"

    def reduced(x: Tensor, reduce: Step) -> Tensor:
        windows = x.permute(0, 2, 3, 1).reshape(-1, rows, down, columns, across, maps)
        return reduce(windows, (2, 4)).permute(0, 3, 1, 2)

    def largest(w: Tensors, x: Tensor) -> Tensor:
        return reduced(x, torch.amax) if compiled else F.max_pool2d(x, (down, across))

    def subsample(w: Tensors, x: Tensor) -> Tensor:
        if compiled:
            sums = reduced(x, torch.sum)
        else:
            sums = F.avg_pool2d(x, (down, across), divisor_override=1)
        return torch.addcmul(w[bias].view(-1, 1, 1), sums, w[weight].view(-1, 1, 1))

    return largest if kind(stage) == "maxpool" else subsample


def _local(
    weight: str, bias: str, windows: Tensor, output: tuple[int, ...], w: Tensors, x: Tensor
) -> Tensor:
    """With the samples innermost, windows are whole rows to gather, and then one `baddbmm`."""
    (maps, rows, columns), samples = output, len(x)
    units = F.pad(x.permute(2, 3, 1, 0).reshape(-1, samples), (0, 0, 0, 1))
    gathered = units.index_select(0, windows).view(rows * columns, -1, samples)
    y = torch.baddbmm(w[bias], w[weight], gathered)
    return y.view(rows, columns, maps, samples).permute(3, 2, 0, 1)


def _captured(function: Step, examples: tuple[Tensor, ...]) -> Step:
    """`function` as a CUDA graph. It runs a few times first, on a side stream as capture needs."""
    inputs = [example.clone() for example in examples]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function(*inputs)

    def replay(*arguments: Tensor, keep_alive: Step = function) -> Tensor:
        """The graph points at the tensors of `function`, so this holds on to it."""
        for fixed, argument in zip(inputs, arguments, strict=True):
            fixed.copy_(argument)
        graph.replay()
        return result

    return replay
