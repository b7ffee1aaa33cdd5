"""SmolLM2 beside llama.cpp, and its memory. Run: python -m benchmarks.language [ROUNDS] [WEIGHTS ...]"""

import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import method
from texpr.models import Generator
from texpr.models.checkpoint import Checkpoint

MODEL, CAPACITY, PROMPT, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 128, 64
_BYTES = {"f32": 4, "bf16": 2, "i8": 1 + 4 / 32}
_MEMORY = f"""
import sys
from benchmarks import method
from texpr.models import Generator
generator = Generator(sys.argv[1], weights=sys.argv[2], capacity={CAPACITY})
for count in (64, 1024):
    list(generator.tokens(list(range(1000, 1000 + {PROMPT})), count, stop=()))
    print(method.megabytes("VmHWM"))
"""


def _in_f32(checkpoint: Checkpoint, folder: Path) -> Path:
    """The checkpoint is in bf16, and texpr would keep it so, which would not be a test of f32 weights."""
    from safetensors.numpy import save_file

    save_file({k: v.astype(np.float32) for k, v in checkpoint.arrays.items()}, folder / "model.safetensors")
    shutil.copy(checkpoint.file("config.json"), folder)
    return folder


def _write_gguf(checkpoint: Checkpoint, weights: str, path: Path) -> None:
    import gguf

    setting, writer = checkpoint.setting, gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": setting("num_attention_heads"), "k_proj": setting("num_key_value_heads")}
    writer.add_context_length(setting("max_position_embeddings"))
    writer.add_embedding_length(setting("hidden_size"))
    writer.add_block_count(setting("num_hidden_layers"))
    writer.add_feed_forward_length(setting("intermediate_size"))
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(setting("rms_norm_eps"))
    writer.add_rope_freq_base(setting("rope_theta"))
    tokenizer = json.loads(checkpoint.file("tokenizer.json").read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, setting("num_hidden_layers"))
    for name, array in checkpoint.arrays.items():
        values = array.astype(np.float32)
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType[{"i8": "Q8_0"}.get(weights, weights.upper()) if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _peer(path: Path, flash: bool) -> Callable[[list[int]], Iterator[int]]:
    import llama_cpp

    threads = {"n_threads": method.THREADS, "n_threads_batch": method.THREADS}
    model = llama_cpp.Llama(str(path), n_ctx=CAPACITY, flash_attn=flash, verbose=False, **threads)

    def tokens(given: list[int]) -> Iterator[int]:
        model.reset()
        while True:
            model.eval(given)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            yield (given := [int(logits.argmax())])[0]

    return tokens


def _paces(tokens: Iterator[int]) -> tuple[float, float]:
    """Tokens a second, for the prompt and for what follows."""
    time.sleep(method.PAUSE)
    times = [time.perf_counter()] + [time.perf_counter() for _ in zip(range(NEW + 1), tokens)]
    return PROMPT / (times[1] - times[0]), NEW / (times[-1] - times[1])


def _speed_row(model: Any, checkpoint: Checkpoint, weights: str, folder: Path, rounds: int) -> list[str]:
    _write_gguf(checkpoint, weights, file := folder / f"{weights}.gguf")
    generator = Generator(model, weights=weights, capacity=CAPACITY, threads=method.THREADS)
    prompt = [*range(1000, 1016)] * (PROMPT // 16)  # which any model that works continues
    engines = [lambda given: generator.tokens(given, NEW + 1, stop=()), _peer(file, True), _peer(file, False)]
    assert all(next(engine(prompt)) == prompt[0] for engine in engines)
    paces = np.array([[_paces(engine(prompt)) for engine in engines] for _ in range(rounds)])
    row = [weights]
    for phase in paces.transpose(2, 1, 0):
        ours, *theirs = map(statistics.median, phase)
        row += [f"{ours:.0f}", f"{max(theirs):.0f}", f"{ours / max(theirs):.2f}x"]
    return row


def main(rounds: int, kinds: list[str]) -> None:
    checkpoint, speeds, sizes = Checkpoint(MODEL), [], []
    setting, count = checkpoint.setting, sum(array.size for array in checkpoint.arrays.values())
    per_token = 2 * setting("num_hidden_layers") * setting("num_key_value_heads") * setting("hidden_size")
    cache = per_token // setting("num_attention_heads") * CAPACITY * 4 / 1e6
    with tempfile.TemporaryDirectory() as folder:
        for weights in kinds:
            method.progress(f"SmolLM2 in {weights}")
            model = _in_f32(checkpoint, Path(folder)) if weights == "f32" else MODEL
            speeds.append(_speed_row(model, checkpoint, weights, Path(folder), rounds))
            figures = [count * _BYTES[weights] / 1e6, cache, *method.in_new_process(_MEMORY, model, weights)]
            sizes.append([weights, *(f"{size:.0f}" for size in figures)])
    print(method.hardware(), end="\n\n")
    head = ["Weights", "Prompt, tokens/s", "llama.cpp", "Speed-up", "Decode, tokens/s", "llama.cpp", "Speed-up"]
    method.report(head, speeds)
    method.report(["Weights", "Their size, MB", "Cache, MB", "Peak after 64 tokens, MB", "After 1,024, MB"], sizes)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5, sys.argv[2:] or list(_BYTES))
