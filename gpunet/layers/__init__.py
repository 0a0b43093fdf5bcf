"""The parts that networks are made of."""

from gpunet.layers.base import Layer
from gpunet.layers.convolution import Conv, Local
from gpunet.layers.custom import Custom
from gpunet.layers.dense import Dense
from gpunet.layers.pooling import MaxPool, Subsample
from gpunet.layers.rbf import Rbf

BUILT_IN: tuple[type[Layer], ...] = (Conv, Dense, Local, MaxPool, Rbf, Subsample)

__all__ = ["Conv", "Custom", "Dense", "Layer", "Local", "MaxPool", "Rbf", "Subsample"]
