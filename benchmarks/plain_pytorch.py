"""LeNet-5 on MNIST as a good plain PyTorch script: the peer of a whole `gpunet train` command.

It has gpunet's recipe, the data in memory as one tensor, channels-last and the fused optimizer.
It does not compile: that takes longer than all the training.
"""

import argparse
import gzip
import json
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpunet import codes

C3_TABLE = "012 123 234 345 045 015 0123 1234 2345 0345 0145 0125 0134 1245 0235 012345"


def squash(a: Tensor) -> Tensor:
    return 1.7159 * torch.tanh(2 / 3 * a)


class Subsample(nn.Module):
    def __init__(self, maps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((maps, 1, 1), 0.25))
        self.bias = nn.Parameter(torch.zeros(maps, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return squash(torch.addcmul(self.bias, F.avg_pool2d(x, 2, divisor_override=1), self.weight))


class LeNet5(nn.Module):
    """Gives scores for a softmax: -0.1 * distance, and -2 for "none of these", the MAP loss."""

    def __init__(self) -> None:
        super().__init__()
        self.c1, self.s2 = nn.Conv2d(1, 6, 5), Subsample(6)
        self.c3, self.s4 = nn.Conv2d(6, 16, 5), Subsample(16)
        self.c5, self.f6 = nn.Linear(400, 120), nn.Linear(120, 84)
        table = [[str(source) in row for source in range(6)] for row in C3_TABLE.split()]
        centres = codes.words("bitmap", 10, 84, "0123456789", np.random.default_rng(0))
        self.register_buffer("mask", torch.tensor(table).float().view(16, 6, 1, 1))
        self.register_buffer("centres", torch.tensor(centres).float())
        initialise(self, gain=1)
        self.c3.weight.data *= (6 / self.mask.sum(1, keepdim=True)).sqrt()
        for layer, gain in ((self.c1, 1.4), (self.c3, 1.4), (self.c5, 0.6), (self.f6, 0.3)):
            layer.weight.data *= gain

    def forward(self, x: Tensor) -> Tensor:
        x = self.s2(squash(self.c1(x)))
        x = self.s4(squash(F.conv2d(x, self.c3.weight * self.mask, self.c3.bias)))
        x = squash(self.f6(squash(self.c5(x.flatten(1)))))
        return F.pad(-0.1 * (x[:, None] - self.centres).square().sum(2), (0, 1), value=-2.0)


def lenet5_modern() -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    initialise(model, gain=2)
    return model


def initialise(model: nn.Module, gain: float) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            bound = math.sqrt(3 * gain / layer.weight[0].numel())
            nn.init.uniform_(layer.weight, -bound, bound)
            nn.init.zeros_(layer.bias)


def read(folder: Path, half: str, device: str) -> tuple[Tensor, Tensor]:
    def values(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{half}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header), device=device)

    images = F.pad(values("images-idx3", 16).view(-1, 1, 28, 28), (2, 2, 2, 2))
    return images.float().mul_(1.275 / 255).sub_(0.1), values("labels-idx1", 8).long()


def distort(x: Tensor, share: float) -> Tensor:
    """Shift, scale, squeeze, shear and turn the first `share` of a shuffled batch, in place."""
    some = x[: round(share * len(x))]
    right, down, scale, squeeze, shear, turn = 2 * torch.rand(6, len(some), device=x.device) - 1
    across = [1 + 0.1 * (scale - squeeze), 0.2 * shear - 0.1 * turn, 0.0875 * right]
    downward = [0.1 * turn, 1 + 0.1 * (scale + squeeze), 0.0875 * down]
    grid = F.affine_grid(torch.stack(across + downward, 1).view(-1, 2, 3), some.shape, False)
    some.copy_(F.grid_sample(some, grid, padding_mode="border", align_corners=False))
    return x


def one_cycle(done: float) -> float:
    if done < 0.15:
        return 0.04 + 0.96 * done / 0.15
    return (1 + math.cos(math.pi * (done - 0.15) / 0.85)) / 2


def main() -> None:
    networks = {"lenet5": LeNet5, "lenet5-modern": lenet5_modern}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--network", choices=networks, default="lenet5")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.007)
    parser.add_argument("--distort", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    device = "cuda" if options.device == "gpu" else "cpu"
    torch.set_flush_denormal(True)
    torch.manual_seed(options.seed)
    images, labels = read(options.data, "train", device)
    model = networks[options.network]().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(
        model.parameters(), options.lr, (0.9, 0.99), 1e-8, 0.02, fused=True
    )
    steps = options.epochs * math.ceil(len(images) / options.batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: one_cycle(step / steps))
    for _ in range(options.epochs):
        for rows in torch.randperm(len(images), device=device).split(options.batch_size):
            x = distort(images[rows], options.distort) if options.distort else images[rows]
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels[rows]).backward()
            optimizer.step()
            schedule.step()

    images, labels = read(options.data, "t10k", device)
    with torch.inference_mode():
        answers = torch.cat([model(x)[:, :10].argmax(1) for x in images.split(250)])
    torch.save(model.state_dict(), f"{options.network}.pt")
    print(json.dumps({"test_error": (answers != labels).sum().item() / len(labels)}))


if __name__ == "__main__":
    main()
