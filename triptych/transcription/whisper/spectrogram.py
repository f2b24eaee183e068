"""Whisper's log-mel spectrogram."""

import numpy as np
import torch
from transformers.audio_utils import mel_filter_bank

from triptych.transcription.whisper.config import HOP_SAMPLES, SAMPLE_RATE, WhisperConfig

_FFT_SAMPLES = 400
# In powers of ten below the recording's loudest value.
_DYNAMIC_RANGE = 8.0
_FRAMES_AT_ONCE = 6000


def log_mel(samples: np.ndarray, config: WhisperConfig) -> np.ndarray:
    """Returns [frames, mel bins]. A recording shorter than a window is first filled up with silence.

    transformers' extractor gives the same values, but holds the whole Fourier transform, which takes gigabytes.
    """
    if (missing := config.window_frames * HOP_SAMPLES - len(samples)) > 0:
        samples = np.pad(samples, (0, missing))
    padded = torch.from_numpy(np.pad(samples, _FFT_SAMPLES // 2, "reflect"))
    frames = padded.unfold(0, _FFT_SAMPLES, HOP_SAMPLES)[:-1]
    bank = mel_filter_bank(_FFT_SAMPLES // 2 + 1, config.mel_bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
    filters = torch.from_numpy(bank).float()
    taper = torch.hann_window(_FFT_SAMPLES)
    mel = torch.empty(len(frames), config.mel_bins)
    for part, target in zip(frames.split(_FRAMES_AT_ONCE), mel.split(_FRAMES_AT_ONCE), strict=True):
        torch.matmul(torch.fft.rfft(part * taper).abs().square(), filters, out=target)
    mel.clamp_(min=1e-10).log10_()
    return mel.clamp_(min=mel.max() - _DYNAMIC_RANGE).add_(4).div_(4).numpy()
