"""Decodes a recording's audio track to mono, at a model's sample rate."""

from itertools import chain, groupby

import numpy as np

from triptych.media.recording import Recording, decoded

# A longer gap between two packets is filled with silence.
_MIN_GAP_SECONDS = 0.2


def read_audio(recording: Recording, rate: int, start: float | None = None) -> np.ndarray | None:
    """Returns float32 samples, or None if there is no track. With `start`, they begin at that second of the file."""
    import av

    with recording.open() as container:
        track = recording.track(container, "audio")
        if not track:
            return None
        if start is not None:
            recording.check_length((track.duration or 0) * track.time_base, "audio")
        packets = chain(recording.demux(container, track), [None])
        frames = (frame for packet in packets for frame in decoded(track.codec_context, packet))
        parts: list[np.ndarray] = []
        origin = start
        count = 0  # samples in `parts`
        early = 0  # samples before `start`, which are cut off at the end
        is_first_frame = True
        # Files that were joined may change their rate or channels, and a resampler takes only one format.
        for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
            resampler = av.AudioResampler("fltp", rate=rate)
            for frame in chain(run, [None]):
                if frame is not None and frame.pts is not None:
                    time = float(frame.pts * track.time_base)
                    origin = time if origin is None else origin
                    gap = round((time - origin) * rate) + early - count
                    if gap < 0 and is_first_frame:
                        early -= gap
                    elif gap > (0 if is_first_frame else _MIN_GAP_SECONDS * rate):
                        count += gap
                        recording.check_length(count / rate, "audio")
                        parts.append(np.zeros(gap, np.float32))
                is_first_frame = False
                for part in resampler.resample(frame):
                    parts.append(part.to_ndarray().mean(0))
                    count += part.samples
                recording.check_length(count / rate, "audio")
    if not parts:
        if recording.kind == "audio":
            raise recording.refusal("the file has no sound that can be decoded.")
        return None
    samples = np.concatenate(parts)[early:]
    # Hours of sound take gigabytes, so there is no third copy.
    parts.clear()
    return np.nan_to_num(samples, copy=False).clip(-4, 4, out=samples)
