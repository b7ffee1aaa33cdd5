"""Speaks a sentence's phonemes to a WAV file, with a Piper voice.

    python examples/speak.py [OUT.wav] [PHONEMES]

The phonemes are in the IPA, as `espeak-ng -q --ipa "Your sentence."` prints them. The model decides how long the sound
is, so its output has a size from data. It needs `pip install huggingface_hub`, and downloads 64 MB once.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import texpr as tx

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001


def speak(path: str = "speech.wav", phonemes: str = SENTENCE) -> None:
    model, settings = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json"))
    voice = json.loads(Path(settings).read_bytes())
    codes, rate = voice["phoneme_id_map"], voice["audio"]["sample_rate"]
    if unknown := set(phonemes) - codes.keys():
        sys.exit(f"the voice has no phoneme {min(unknown)!r}")
    # The voice was trained with a blank after each symbol, between a mark for the start and one for the end.
    ids = [code for symbol in f"^{phonemes}" for code in (*codes[symbol], *codes["_"])] + codes["$"]
    scales = np.array([voice["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")], np.float32)

    sound = tx.compile(model)(np.array([ids]), np.array([len(ids)]), scales).ravel()

    with wave.open(path, "wb") as file:
        file.setparams((1, 2, rate, len(sound), "NONE", ""))
        file.writeframes((sound.clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"{path}: {len(sound) / rate:.1f} s of speech")


if __name__ == "__main__":
    speak(*sys.argv[1:])
