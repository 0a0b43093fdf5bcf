"""Score RapidOCR and Tesseract on the pictures that real_pictures.py takes.

    pip install rapidocr==3.10.1 onnxruntime click; apt-get install tesseract-ocr
    python benchmarks/other_readers.py FOLDER...

Both are held to gpunet's alphabet, and run in each mode that suits numbers. Compare gpunet with
the best of them. They have no "?", so a label's "?" is not asked of them.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageOps
from rapidocr import RapidOCR
from real_pictures import labelled, score

ALPHABET = "0123456789.,-+/:"


def opened(path: Path) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def rapid_engine() -> RapidOCR:
    engine = RapidOCR(params={"Global.log_level": "error", "Global.text_score": 0.0})
    engine(Image.new("RGB", (96, 48)), use_det=False, use_cls=False)  # loads the recogniser
    session, names = engine.text_rec.session, engine.text_rec.postprocess_op.character
    allowed = np.array([i == 0 or name in set(ALPHABET + " ") for i, name in enumerate(names)])
    session.infer_argmax = lambda batch: session(batch) * allowed  # the decoder takes scores too
    return engine


def rapid(engine: RapidOCR, mode: str, path: Path) -> str:
    """The picture as one line, or the lines that its detector finds, or else as one line."""
    picture = opened(path)
    if mode != "line":
        found, rows, bottom = engine(picture, use_det=True, use_cls=False), [], -1.0
        for box, text in zip(found.boxes, found.txts, strict=True) if found.txts else ():
            if box[:, 1].mean() > bottom:
                rows, bottom = [*rows, []], box[:, 1].max()
            rows[-1].append((box[0, 0], text))
        lines = (" ".join(text for _, text in sorted(row)).strip() for row in rows)
        if (text := "\n".join(filter(None, lines))) or mode == "page":
            return text
    return "".join(engine(picture, use_det=False, use_cls=False).txts or ()).strip()


def tesseract(mode: int, path: Path) -> str:
    """With dark ink, a margin, and at a moderate size, as its manual advises."""
    grey = ImageOps.autocontrast(opened(path).convert("L"))
    grey = grey if np.median(grey) > np.mean(grey) else ImageOps.invert(grey)
    grey = ImageOps.contain(grey, (1000, 1000) if mode == 6 else (4000, 48))
    with tempfile.TemporaryDirectory() as folder:
        ImageOps.expand(grey, 10, int(np.median(grey))).save(file := Path(folder, "a.png"))
        options = ["--psm", str(mode), "-c", f"tessedit_char_whitelist={ALPHABET} "]
        text = subprocess.run(
            ["tesseract", file, "-", *options],
            capture_output=True,
            text=True,
            env=os.environ | {"OMP_THREAD_LIMIT": "1"},
        ).stdout
    return "\n".join(line.strip() for line in text.splitlines() if line.strip())


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=Path)
@click.option("--misses", is_flag=True, help="List each picture that is not read exactly.")
def main(folders: list[Path], misses: bool) -> None:
    texts = {path: text.replace("?", "") for path, text in labelled(folders)[1].items()}
    engine = rapid_engine()
    for mode in ("line", "page", "page or line"):
        score(f"RapidOCR, {mode}", texts, partial(rapid, engine, mode), misses)
    for name, number in {"block": 6, "line": 7, "raw line": 13}.items():
        score(f"Tesseract, {name}", texts, partial(tesseract, number), misses)


if __name__ == "__main__":
    main()
