"""A recording's sound, as one channel at a model's rate."""

from itertools import chain, groupby

import numpy as np

from triptych.media.recording import Recording, decoded


def read_sound(recording: Recording, rate: int, start: float | None = None) -> np.ndarray | None:
    """float32 samples, or None if there is no track. With `start`, they begin at that time of the file."""
    import av

    with recording.open() as container:
        if not (track := recording.track(container, "audio")):
            return None
        recording.check_length((track.duration or 0) * track.time_base if start is not None else 0, "audio")
        packets = chain(recording.demux(container, track), [None])
        frames = (frame for packet in packets for frame in decoded(track.codec_context, packet))
        parts: list[np.ndarray] = []
        lead = count = 0
        # Files that were joined may change their rate or channels, and a resampler takes only one form.
        for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
            resampler = av.AudioResampler("fltp", rate=rate)
            for frame in chain(run, [None]):
                if not count and start is not None and frame is not None and frame.pts is not None:
                    lead = round((frame.pts * track.time_base - start) * rate)
                for part in resampler.resample(frame):
                    parts.append(part.to_ndarray().mean(0))
                    count += part.samples
                recording.check_length((max(lead, 0) + count) / rate, "audio")
    if not parts:
        if recording.kind == "audio":
            raise recording.refusal("the file has no sound that can be decoded.")
        return None
    samples = np.concatenate([np.zeros(max(lead, 0), np.float32), *parts])[max(-lead, 0) :]
    return np.nan_to_num(samples, copy=False).clip(-4, 4)
