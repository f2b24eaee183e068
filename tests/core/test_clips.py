"""Videos and sounds as users save them. Each frame shows its own number as its shade of grey."""

import io
import time
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.clips import RATE, tones, write
from tests.pictures import noise, saved
from triptych.errors import BadRequest
from triptych.media import video as video_module
from triptych.media.audio import read_audio
from triptych.media.recording import Recording
from triptych.media.video import Video
from triptych.settings import Limits

FRAMES = [np.full((48, 64, 3), 4 * number, np.uint8) for number in range(60)]
GROUPS = {"g": "12", "keyint_min": "12", "sc_threshold": "0", "bf": "2", "b_strategy": "0", "crf": "4"}
CLEAN = write(FRAMES, options=GROUPS)


def opened(data, **limits):
    return Video(Recording(data, "video", Limits(**limits)))


def seen(video, *seconds):
    """For each time, the frame's number and its own time."""
    frames = video.frames([round(at * video.rate) for at in seconds])
    return [(round(frame.pixels.mean() / 4), round(frame.seconds, 2)) for frame in frames]


def remuxed(data, change, format="mp4"):
    """`change` gets each packet and its number, and returns what to keep."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format) as target:
        track = target.add_stream_from_template(source.streams[0])
        for number, packet in enumerate(p for p in source.demux() if p.size):
            if change(packet, number):
                packet.stream = track
                target.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(
    ("codec", "format", "options"),
    [("libx264", format, GROUPS) for format in ("mp4", "mov", "matroska", "mpegts", "flv", "avi")]
    + [("libx264", "mp4", GROUPS | {"x264-params": "open-gop=1"}), ("libx265", "mp4", {"g": "12", "crf": "4"})]
    + [("libvpx-vp9", "webm", {"g": "12", "crf": "4"}), ("mpeg4", "avi", {"qmax": "2"})],
)
def test_frames_come_at_their_times(codec, format, options):
    video = opened(write(FRAMES, 10, codec, format, options=options))
    assert (video.count, video.rate, video.seconds) == (60, 10, 6)
    numbers = [0, 1, 11, 12, 13, 35, 47, 59]
    assert seen(video, *(n / 10 for n in numbers)) == [(n, n / 10) for n in numbers]
    assert [seen(video, n / 10)[0][0] for n in range(60)] == list(range(60))


def test_a_stream_with_no_count_and_no_length():
    live = write(FRAMES, format="matroska", options=GROUPS, muxer={"live": "1"})
    with av.open(io.BytesIO(live)) as container:
        assert not container.streams[0].frames
    assert (opened(live).seconds, seen(opened(live), 5.9)) == (6, [(59, 5.9)])


def test_only_what_leads_up_to_a_sample_is_decoded(monkeypatch):
    packets, decoded = [], video_module.decoded
    monkeypatch.setattr(video_module, "decoded", lambda codec, packet: packets.append(1) or decoded(codec, packet))
    assert seen(opened(CLEAN), 0, 4.8) == [(0, 0), (48, 4.8)]
    assert len(packets) <= 16


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_rate(format):
    video = opened(write(FRAMES[:6], format=format, times=[0, 0.1, 0.2, 4, 4.5, 9], options={"crf": "4", "bf": "0"}))
    assert 9 < video.seconds < 9.2
    assert seen(video, 0, 1, 2, 4.2, 8, 9.02) == [
        (0, 0),
        (2, 0.2),
        (2, pytest.approx(2, abs=0.02)),
        (3, 4),
        (4, 4.5),
        (5, 9),
    ]


def test_a_clip_trimmed_without_re_encoding_starts_where_a_player_does():
    def from_frame_17(packet, number):
        shift = round(1.7 / packet.time_base)
        packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return number >= 12

    video = opened(remuxed(CLEAN, from_frame_17))
    assert (video.count, seen(video, 0, 1, 4.2)) == (43, [(17, 0), (27, 1), (59, 4.2)])


def test_joined_broadcasts_and_a_clock_that_starts_late():
    joined = opened(b"".join(write(half, format="mpegts", options=GROUPS) for half in (FRAMES[:30], FRAMES[30:])))
    assert (joined.seconds, seen(joined, 0, 2.9, 3, 5.9)) == (6, [(0, 0), (29, 2.9), (30, 3), (59, 5.9)])
    late = opened(write(FRAMES, format="matroska", times=[4000 + n / 10 for n in range(60)], options=GROUPS))
    assert seen(late, 0, 3) == [(0, 0), (30, 3)]


def test_a_gap_in_a_sound_track_is_silence():
    def with_gap(packet, number):
        packet.pts = packet.dts = packet.pts + 5000 * (packet.pts >= 1000)
        return True

    samples = heard(remuxed(write(sound=tones(0, 2), format="matroska"), with_gap, "matroska"))
    assert len(samples) == pytest.approx(7 * RATE, abs=20)
    assert not samples[2 * RATE : 6 * RATE].any()


def test_a_broadcast_that_starts_between_key_frames():
    video = opened(remuxed(CLEAN, lambda packet, number: number >= 5, "mpegts"))
    # Its time starts at frame 4, and nothing can be decoded before frame 12.
    assert seen(video, 0, 0.2, 1.8) == [(12, 0.8), (12, 0.8), (22, 1.8)]


@pytest.mark.parametrize("damaged", [0, 14, 24, 59])
def test_one_damaged_packet_costs_only_its_neighbours(damaged):
    def damage(packet, number):
        if number == damaged:
            packet.update(b"\xff" * packet.size)
        return True

    video = opened(remuxed(CLEAN, damage))
    frames = seen(video, *np.arange(0, 6, 0.1))
    assert len(frames) == 60
    harmed = range(damaged // 12 * 12 - 2, damaged // 12 * 12 + 12)
    assert all(frames[n] == (n, n / 10) for n in range(60) if n not in harmed)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotation_flag_is_applied_once(degrees, mirrored):
    stored = noise(0, (64, 48))

    def flag(track):
        track.set_display_rotation(degrees, hflip=mirrored)

    (frame,) = opened(write([np.asarray(stored)], codec="png", format="mov", pixels="rgb24", prepare=flag)).frames([0])
    shown = stored.rotate(degrees, expand=True)
    assert np.array_equal(frame.pixels, shown.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else shown)


def test_pixels_that_are_not_square_and_a_gif():
    def stretch(track):
        track.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert next(opened(write(FRAMES, prepare=stretch)).frames([0])).pixels.shape == (48, 96, 3)
    first, *more = map(Image.fromarray, FRAMES[:9])
    gif = opened(saved(first, "GIF", save_all=True, append_images=more, duration=200))
    assert (gif.seconds, seen(gif, 0.4, 1.6)) == (1.8, [(2, 0.4), (8, 1.6)])


def test_memory_follows_the_sampled_frames():
    video = opened(write([np.zeros((720, 1280, 3), np.uint8)] * 60, options={"preset": "ultrafast"}))
    tracemalloc.start()
    assert sum(1 for _ in video.frames(range(0, 60, 2))) == 30
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 720 * 1280 * 3


@pytest.mark.parametrize(
    ("data", "limits", "cause"),
    [
        (b"", {}, "empty"),
        (b"plain text, and no video at all", {}, "no readable video"),
        (saved(noise(0)), {}, "no readable video"),
        (b"ffconcat version 1.0\nfile 'other.mp4'\n", {}, "no readable video"),
        (CLEAN[: len(CLEAN) // 2], {}, "cut off"),
        ((whole := write(FRAMES, format="matroska", options=GROUPS))[: len(whole) * 2 // 3], {}, "cut off after"),
        (write(sound=tones(0, 1), format="wav"), {}, "no video track"),
        (CLEAN, {"max_video_seconds": 5}, "longer than the limit of 5 seconds"),
        (write(FRAMES, format="mpegts"), {"max_video_seconds": 5}, "longer than the limit of 5 seconds"),
        (CLEAN, {"max_pixels": 3000}, "64 x 48, which is over the limit"),
        (CLEAN, {"max_pixels": 100}, "over the limit"),
        (write([np.zeros((2048, 2048, 3), np.uint8)], codec="libvpx-vp9", format="webm"), {"max_pixels": 100}, "over"),
        (write(FRAMES, options={"x264-params": "colormatrix=YCgCo"}), {}, "colour space"),
        (CLEAN, {"decode_seconds": 1e-9}, "seconds to decode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_video_is_refused_quickly_with_its_cause(data, limits, cause):
    start = time.process_time()
    with pytest.raises(BadRequest, match=cause):
        list(opened(data, **limits).frames([0]))
    assert time.process_time() - start < 1


def heard(data, start=None, kind="audio", **limits):
    return read_audio(Recording(data, kind, Limits(**limits)), RATE, start)


@pytest.mark.parametrize(
    ("format", "codec", "rate", "channels"),
    [
        ("wav", "pcm_s16le", RATE, 1),
        ("wav", "pcm_s24le", 44100, 2),
        ("flac", "flac", 48000, 2),
        ("mp3", "libmp3lame", 44100, 2),
        ("mp4", "aac", 44100, 1),
        ("ogg", "libopus", 48000, 2),
    ],
)
def test_all_of_a_sound_is_heard_at_its_level(format, codec, rate, channels):
    sound = np.tile(tones(0, 3, rate), (channels, 1))
    samples, clean = heard(write(sound=sound, format=format, sound_codec=codec, sound_rate=rate)), tones(0, 3) / 2**15
    assert 0 <= len(samples) - len(clean) < 400
    assert np.linalg.norm(samples[: len(clean)] - clean) / np.linalg.norm(clean) < 0.2


def test_a_videos_sound_keeps_its_place_and_its_limit():
    late = write(FRAMES, format="matroska", sound=tones(0, 2), sound_start=1)
    assert np.array_equal(heard(late, 0.0, "video"), np.concatenate((np.zeros(RATE), tones(0, 2) / 2**15)))
    assert heard(CLEAN, 0.0, "video") is None
    with pytest.raises(BadRequest, match=r"audio is longer than the limit of 2 seconds\. Set use_audio"):
        heard(late, 0.0, "video", max_audio_seconds=2)
    with pytest.raises(BadRequest, match=r"audio is longer than the limit of 2 seconds\.$"):
        heard(write(sound=tones(0, 3), format="wav"), max_audio_seconds=2)
    with pytest.raises(BadRequest, match="no audio track"):
        heard(CLEAN)
