"""What a picture shows that its 28 x 28 sample hides: that it is not one character."""

from gpunet.ensemble import Ensemble
from gpunet.model import Model
from gpunet.pictures.marks import Mark, join
from gpunet.pictures.preparation import pen_width
from gpunet.pictures.preparing import Sight
from gpunet.pictures.reading import Reader

BLANK, SEVERAL, SCRIBBLE = "blank", "several characters", "scribble"


def objection(sight: Sight, model: Model | Ensemble) -> str | None:
    """Why a cleaned-up picture is not one of the model's classes, if that is plain to see."""
    if not sight.marks or all(mark.stray for mark in (*sight.marks, *sight.others)):
        return None if sight.marks and "." in (model.classes or ()) else BLANK
    names = [str(name) for name in model.classes or ()]
    if not names or not all(len(name) == 1 and name.isascii() for name in names):
        return None  # a drawing or a word may have any number of parts
    whole = join(sight.marks)
    if any(_rivals(mark, whole) for mark in sight.others):
        return SEVERAL
    tall = sum(mark.height > 0.4 * whole.height for mark in sight.marks)
    if (tall > 1 or whole.width > 0.9 * whole.height) and len(Reader(model).line(sight.marks)) > 1:
        return SEVERAL
    return SCRIBBLE if _tangle(whole) > (5.2 if "".join(names).isdigit() else 8) else None


def _rivals(mark: Mark, whole: Mark) -> bool:
    """Whether a mark is a character too, and not dirt or a neighbour that the edge cuts off."""
    least = 0.8 if mark.at_edge else 0.45
    return mark.height > least * whole.height and mark.size > least * whole.size


def _tangle(mark: Mark) -> float:
    """The strokes' length in sizes of the character: 1 for a 1, and about 3.5 for an 8."""
    strokes = mark.ink > 0.4
    return float(strokes.sum() / pen_width(strokes) / mark.size)
