"""A recording's sound, as one channel at a model's rate."""

from itertools import chain, groupby

import numpy as np

from triptych.media.recording import Recording, decoded

# Seconds. A longer gap between two packets is silence.
_LEAST_GAP = 0.2


def read_audio(recording: Recording, rate: int, start: float | None = None) -> np.ndarray | None:
    """float32 samples, or None if there is no track. With `start`, they begin at that time of the file."""
    import av

    with recording.open() as container:
        if not (track := recording.track(container, "audio")):
            return None
        recording.check_length((track.duration or 0) * track.time_base if start is not None else 0, "audio")
        packets = chain(recording.demux(container, track), [None])
        frames = (frame for packet in packets for frame in decoded(track.codec_context, packet))
        parts: list[np.ndarray] = []
        origin, count, early, first = start, 0, 0, True
        # Files that were joined may change their rate or channels, and a resampler takes only one form.
        for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
            resampler = av.AudioResampler("fltp", rate=rate)
            for frame in chain(run, [None]):
                if frame is not None and frame.pts is not None:
                    time = float(frame.pts * track.time_base)
                    origin = time if origin is None else origin
                    gap = round((time - origin) * rate) + early - count
                    if gap < 0 and first:
                        early -= gap
                    elif gap > (0 if first else _LEAST_GAP * rate):
                        recording.check_length((count := count + gap) / rate, "audio")
                        parts.append(np.zeros(gap, np.float32))
                first = False
                for part in resampler.resample(frame):
                    parts.append(part.to_ndarray().mean(0))
                    count += part.samples
                recording.check_length(count / rate, "audio")
    if not parts:
        if recording.kind == "audio":
            raise recording.refusal("the file has no sound that can be decoded.")
        return None
    samples = np.concatenate(parts)[early:]
    return np.nan_to_num(samples, copy=False).clip(-4, 4)
