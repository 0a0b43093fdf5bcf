"""onnxruntime, on the file that `gpunet export` writes."""

import tempfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from cases import Case
from contestant import Contestant, Trial

from gpunet.io.onnx_export import export_onnx

_options = onnxruntime.SessionOptions()
_providers: list[object] = []


def start(device: str, one_thread: bool, tf32: bool) -> str:
    _options.intra_op_num_threads = int(one_thread)  # 0 is one per core
    _options.add_session_config_entry("session.set_denormal_as_zero", "1")
    if device == "gpu":
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise RuntimeError("this onnxruntime has no CUDA provider; install onnxruntime-gpu")
        onnxruntime.preload_dlls()
        _providers.append(("CUDAExecutionProvider", {"use_tf32": int(tf32)}))
    _providers.append("CPUExecutionProvider")
    return onnxruntime.__version__


def build(case: Case, method: str) -> Contestant:
    return Inference(case)


class Inference(Contestant):
    """The file scales and pads by itself, so its batches are raw pixels as floats."""

    def __init__(self, case: Case) -> None:
        with tempfile.TemporaryDirectory() as folder:
            whole, cut = (str(Path(folder, name)) for name in ("whole.onnx", "cut.onnx"))
            export_onnx(case.model("cpu"), whole)
            onnx.utils.extract_model(whole, cut, ["input"], ["outputs"])  # without the softmax
            self.session = onnxruntime.InferenceSession(cut, _options, _providers)
        device = "cpu" if case.device == "cpu" else "cuda"
        if device == "cuda" and "CUDAExecutionProvider" not in self.session.get_providers():
            raise RuntimeError("onnxruntime could not load its CUDA provider")
        self.batches = [
            onnxruntime.OrtValue.ortvalue_from_numpy(batch, device)
            for batch in case.batched()[0].astype(np.float32)
        ]
        self.bindings = [self.session.io_binding() for _ in self.batches]
        for binding, batch in zip(self.bindings, self.batches, strict=True):
            binding.bind_ortvalue_input("input", batch)
            binding.bind_output("outputs", device)

    def trial(self) -> Trial:
        self.run(1)
        return Trial(self.bindings[0].copy_outputs_to_cpu()[0])

    def run(self, steps: int) -> None:
        for binding in islice(cycle(self.bindings), steps):
            self.session.run_with_iobinding(binding)
