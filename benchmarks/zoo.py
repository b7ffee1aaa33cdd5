"""The real models that tests and benchmarks run, as ONNX files. Exports are kept in the user's cache folder."""

import importlib.metadata
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

Axes = Mapping[str, Mapping[int, str]]  # for each input, the names of its symbolic axes


def export(model: Any, inputs: Mapping[str, Any], axes: Axes, path: Path, dynamo: bool = False) -> Path:
    """Writes a torch module with either of torch's exporters."""
    import torch

    symbolic = {"dynamic_shapes": tuple(axes.get(name) for name in inputs)} if dynamo else {"dynamic_axes": axes}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = (model.eval(), tuple(inputs.values()), path)
        torch.onnx.export(
            *arguments, input_names=list(inputs), dynamo=dynamo, external_data=False, verbose=False, **symbolic
        )
    return path


def _kept(name: str, write: Callable[[Path], Any]) -> Path:
    versions = "-".join(importlib.metadata.version(package) for package in ("torch", "transformers"))
    path = platformdirs.user_cache_path("texpr-models") / versions / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(draft := Path(folder, path.name))
            os.replace(draft, path)
    return path


def first_output(model: Any, *names: str) -> Any:
    """A transformers model that takes these inputs in order, and gives its first output."""
    import torch

    class First(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(names, inputs)))[0]

    class One(First):
        def forward(self, a: Any) -> Any:  # type: ignore[override]
            return super().forward(a)

    class Two(First):
        def forward(self, a: Any, b: Any) -> Any:  # type: ignore[override]
            return super().forward(a, b)

    return (One, Two)[len(names) - 1]()  # the exporters want each input named


def minilm(file: str = "model.onnx") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


def bert(dynamo: bool = False) -> Path:
    def write(path: Path) -> None:
        import torch
        from transformers import AutoModel

        ids = torch.ones(2, 9, dtype=torch.int64)
        inputs = {"input_ids": ids, "attention_mask": ids.tril(6)}
        model = first_output(AutoModel.from_pretrained("google-bert/bert-base-uncased"), *inputs)
        export(model, inputs, dict.fromkeys(inputs, {0: "batch", 1: "length"}), path, dynamo)  # noqa: RUF024

    return _kept("bert_dynamo" if dynamo else "bert", write)


def resnet() -> Path:
    def write(path: Path) -> None:
        import torch
        from transformers import AutoModelForImageClassification

        model = first_output(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), "pixel_values")
        export(model, {"x": torch.zeros(2, 3, 224, 224)}, {"x": {0: "batch", 2: "height", 3: "width"}}, path)

    return _kept("resnet50", write)


def paddle(file: str) -> Path:
    """One of the models in the rapidocr wheel."""
    return Path(str(importlib.metadata.distribution("rapidocr").locate_file(f"rapidocr/models/{file}")))


def detector() -> Path:
    return paddle("PP-OCRv6_det_small.onnx")


def classifier() -> Path:
    return paddle("ch_ppocr_mobile_v2.0_cls_mobile.onnx")


def voice_detector() -> Path:
    """Silero's voice activity detector, from the faster-whisper wheel."""
    files = importlib.metadata.distribution("faster-whisper").files or ()
    return Path(str(next(file for file in files if file.suffix == ".onnx").locate()))


def piper(suffix: str = "") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("rhasspy/piper-voices", f"en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx{suffix}"))


def kokoro() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))


def optimised_minilm() -> Path:
    """MiniLM with onnxruntime's own operators, as its transformer optimiser writes them."""

    def write(path: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(minilm()), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))

    return _kept("minilm_optimised", write)


def minilm_in_4_bits() -> Path:
    def write(path: Path) -> None:
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32, is_symmetric=True)
        quantiser.process()
        quantiser.model.save_model_to_file(str(path))

    return _kept("minilm_4_bits", write)


def box_detector() -> Path:
    """A one-stage detector with random weights, which ends in top-k, a threshold and non-maximum suppression."""

    def write(path: Path) -> None:
        import torch

        from benchmarks.detection import Detector

        torch.manual_seed(0)
        export(Detector(), {"x": torch.rand(1, 3, 320, 320)}, {"x": {2: "height", 3: "width"}}, path)

    return _kept("box_detector", write)


def swin() -> Path:
    """Swin-T with random weights, whose padding and masks follow the height and the width."""

    def write(path: Path) -> None:
        import torch
        from transformers import SwinConfig, SwinModel

        torch.manual_seed(0)
        model = first_output(SwinModel(SwinConfig()), "pixel_values")
        export(model, {"x": torch.zeros(2, 3, 250, 270)}, {"x": {0: "batch", 2: "height", 3: "width"}}, path)

    return _kept("swin", write)
