"""The peer of `gpunet train --flip` on class folders of photographs: a short PyTorch script.

Three convolutions with batch normalisation; random crops, mirrors and brightness; channels-last.

python benchmarks/pytorch_photos.py FOLDER [SEED]     FOLDER holds train/ and test/
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

EPOCHS, BATCH, MARGIN = 30, 64, 3


def load(folder: Path) -> tuple[Tensor, Tensor]:
    files = sorted(folder.glob("*/*"))
    pixels = np.stack([Image.open(file).convert("RGB") for file in files])
    labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 64 - 2, torch.tensor(labels)


def augmented(x: Tensor) -> Tensor:
    top, left = torch.randint(2 * MARGIN + 1, (2,))
    x = F.pad(x, [MARGIN] * 4, "replicate")[..., top : top + x.shape[2], left : left + x.shape[3]]
    x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3), x)
    return (x + 0.2 * torch.randn(len(x), 1, 1, 1)).contiguous(memory_format=torch.channels_last)


def block(inputs: int, maps: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, maps, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(maps), nn.MaxPool2d(2), nn.ReLU(inplace=True)]


def main(folder: str, seed: str = "0") -> None:
    torch.manual_seed(int(seed))
    (x, y), (test_x, test_y) = load(Path(folder, "train")), load(Path(folder, "test"))
    head = nn.Linear(128 * (x.shape[2] // 8) * (x.shape[3] // 8), int(y.max()) + 1)
    net = nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), nn.Flatten(), head)
    net = net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05, fused=True)
    steps = EPOCHS * -(-len(x) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.004, steps)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(net(augmented(x[rows])), y[rows]).backward()
            optimizer.step()
            schedule.step()
    with torch.inference_mode():
        answers = torch.cat([net.eval()(part).argmax(1) for part in test_x.split(BATCH)])
    print(json.dumps({"test_error": (answers != test_y).float().mean().item()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
