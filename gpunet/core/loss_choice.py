"""Which loss suits a network and its targets."""

from gpunet.core.network import Network
from gpunet.errors import SettingError
from gpunet.layers import Rbf
from gpunet.layers.activations import ACTIVATIONS
from gpunet.layers.settings import look_up
from gpunet.losses import LOSSES, CrossEntropy, Loss, Map, SquaredError


def usual_loss(network: Network, classes: bool) -> Loss:
    if isinstance(last := network.layers[-1], Rbf):
        # One-of-N words differ in two places, and those of the other codes in some forty.
        return Map(scale=2.0 if last.code == "one-of-n" else 0.1, j=2.0)
    if classes and not network.layers[-1].activation:
        return CrossEntropy()
    return named_loss("squared-error", network, classes)


def loss_name(spelling: object) -> str:
    """The key in `LOSSES` that a user's name for a loss stands for."""
    name = str(spelling).replace("_", "-")
    if name in ("categorical-crossentropy", "sparse-categorical-crossentropy"):
        return CrossEntropy.name
    return SquaredError.name if name in ("mse", "mean-squared-error") else name


def named_loss(loss: str | Loss, network: Network, classes: bool) -> Loss:
    """The loss of that name, once it is known to suit the network and the task."""
    if not isinstance(loss, Loss):
        loss = look_up(LOSSES, loss_name(loss), "loss")()
        activation = network.layers[-1].activation
        if isinstance(loss, SquaredError) and classes and activation:
            loss = SquaredError(low=ACTIVATIONS[activation].targets[0])
    if loss.on_distances != network.gives_distances:
        needs = "an" if loss.on_distances else "no"
        raise SettingError(f"The {loss.name} loss is for networks that end in {needs} Rbf layer.")
    if loss.needs_classes and not classes:
        raise SettingError(f"The {loss.name} loss is for classes, and the targets are quantities.")
    return loss
