"""What a picture shows that its 28 x 28 sample hides: that it is not one character."""

import numpy as np
from scipy import ndimage

from gpunet.ensemble import Ensemble
from gpunet.model import Model
from gpunet.pictures.alphabet import DIGIT_LENGTHS
from gpunet.pictures.reading import Reader
from gpunet.preprocessing.cleanup import Sight
from gpunet.preprocessing.components import Component, join

BLANK, SEVERAL, SCRIBBLE = "blank", "several characters", "scribble"
_MOST_LOOPS = (2, 1, 2, 2, 2, 1, 2, 1, 3, 2)  # of each digit, with one for a flourish


def objection(sight: Sight, model: Model | Ensemble, label: object) -> str | None:
    """Why a cleaned-up picture is not the `label` that it was taken for, if that is plain."""
    if not sight.components:
        return BLANK
    names = [str(name) for name in model.classes or ()]
    if not all(len(name) == 1 and name.isascii() for name in names):
        return None  # a drawing or a word may have any number of parts
    whole, digits = join(sight.components), "".join(names).isdigit()
    if digits and all(component.stray for component in sight.components):
        return BLANK
    if any(_rivals(component, whole) for component in sight.others):
        return SEVERAL
    if digits and whole.width > 4 * whole.height and len(sight.components) == 1:
        return SCRIBBLE
    tangled = _tangled(whole, int(str(label)) if digits else None)
    tall = sum(component.height > 0.6 * whole.height for component in sight.components)
    if tangled and tall == 1 and whole.width < 1.3 * whole.height:
        return SCRIBBLE
    if tall > 1 or whole.width > 0.9 * whole.height:
        heights = [character.component.height for character in Reader(model).line(sight.components)]
        if sum(height > 0.55 * max(heights) for height in heights) > 1:
            return SEVERAL
    return SCRIBBLE if tangled else None


def _rivals(component: Component, whole: Component) -> bool:
    """Whether a component is a character too, not dirt or a neighbour that the edge cuts off."""
    least = 0.8 if component.at_edge else 0.45
    return component.height > least * whole.height and component.size > least * min(
        whole.size, whole.height * 2
    )


def _tangled(component: Component, digit: int | None) -> bool:
    """Whether the strokes are longer, or close more loops, than those of the digit or of an @."""
    gaps = np.bincount(ndimage.label(np.pad(component.ink, 1) <= 0.4)[0].ravel())[2:]
    loops = int((gaps > (component.size / 16) ** 2).sum())
    if digit is None:
        return loops > 3 or component.length > 7 * component.size
    longest = 1.15 * DIGIT_LENGTHS[digit] + 0.75
    return loops > _MOST_LOOPS[digit] or component.length > longest * component.size
