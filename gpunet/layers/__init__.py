"""The parts that networks are made of."""

from gpunet.layers.base import Layer
from gpunet.layers.convolution import Conv, Local
from gpunet.layers.custom import Custom
from gpunet.layers.dense import Dense
from gpunet.layers.dropout import Dropout
from gpunet.layers.normalisation import BatchNorm
from gpunet.layers.pooling import AvgPool, GlobalAvgPool, MaxPool, Subsample
from gpunet.layers.rbf import Rbf

BUILT_IN: tuple[type[Layer], ...] = (
    *(Conv, Dense, Local, Rbf),
    *(AvgPool, GlobalAvgPool, MaxPool, Subsample),
    *(BatchNorm, Dropout),
)

__all__ = [
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Custom",
    "Dense",
    "Dropout",
    "GlobalAvgPool",
    "Layer",
    "Local",
    "MaxPool",
    "Rbf",
    "Subsample",
]
