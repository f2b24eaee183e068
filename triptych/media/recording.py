"""A video or audio file: opens it safely, and lists its packets without decoding them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow

from triptych.errors import BadRequest
from triptych.media.images import check_size
from triptych.settings import Limits

# FFmpeg knows many more, among them playlists, which would have it open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,wav,mp3,flac,aac,aiff,caf,amr"
_FORMAT_NAMES = {
    "video": "MP4, MOV, MKV, WebM, AVI, MPEG, FLV, WMV, Ogg, GIF",
    "audio": "WAV, MP3, M4A, AAC, FLAC, Ogg, WebM",
}


class Packet(NamedTuple):
    """`pts` and `duration` are in the track's time base. A packet is `hidden` if an edit list trims it off."""

    pts: int
    duration: int
    is_keyframe: bool
    hidden: bool


class Recording:
    """Opening reads only the header. `kind` is the track that the file must have."""

    def __init__(self, data: Any, kind: str, limits: Limits) -> None:
        self._data = data
        self.kind = kind
        self.limits = limits
        self._deadline = time.monotonic() + limits.decode_seconds
        # This keeps FFmpeg from allocating a huge frame, even while it probes. It is doubled to allow for padding.
        self.decoder_options = {"max_pixels": str(min(2 * limits.max_pixels, 2**31 - 1))}
        if not len(data):
            raise self.refusal("the file is empty.")
        with self.open() as container:
            track = self.track(container, kind)
            if not track:
                raise self.refusal(f"the file has no {kind} track that can be decoded.")
            if kind == "video" and not track.width:
                raise self.refusal(f"the frames are damaged, or over the limit of {limits.max_pixels:,} pixels.")
            if kind == "video":
                check_size(track.width, track.height, limits.max_pixels, kind)
            # Where a player's clock starts. A track may begin later.
            self.start_seconds = None if container.start_time is None else container.start_time / 1e6
            # Other formats' lengths are guesses.
            states_length = container.format.name.startswith(("mov", "matroska", "flac"))
            self._stated_seconds = (container.duration or 0) / 1e6 if states_length else 0
            # Matroska states where it ends, which is not its length if it starts late.
            self.check_length(self._stated_seconds - max(container.start_time or 0, 0) / 1e6, kind)

    @contextmanager
    def open(self) -> Iterator[Any]:
        import av

        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        try:
            file = pyarrow.BufferReader(self._data)
            container = av.open(file, "r", None, self.decoder_options, options, metadata_errors="ignore")
        except (av.FFmpegError, OSError, ValueError) as error:
            raise self.refusal(
                f"the file is cut off, or is no readable {self.kind} ({_FORMAT_NAMES[self.kind]})."
            ) from error
        with container:
            try:
                yield container
            except (av.FFmpegError, OSError) as error:
                raise self.refusal(f"the {self.kind} is damaged or cut off: {error}") from error

    @staticmethod
    def track(container: Any, kind: str) -> Any:
        """Returns the default track of a kind, or else the first, or None. Cover art does not count as video."""
        from av.stream import Disposition

        tracks = [t for t in container.streams if t.type == kind and t.codec_context]
        tracks = [t for t in tracks if Disposition.attached_pic not in t.disposition]
        return max(tracks, key=lambda t: Disposition.default in t.disposition, default=None)

    @cached_property
    def packets(self) -> list[Packet]:
        """The track's packets, in decoding order. They are read because headers often lack a true count or rate."""
        packets: list[Packet] = []
        ends: defaultdict[int, int] = defaultdict(int)
        with self.open() as container:
            track = self.track(container, self.kind)
            shift = 0
            previous_dts = None
            for packet in self.demux(container):
                pts = next(t for t in (packet.pts, packet.dts, ends[packet.stream_index]) if t is not None)
                ends[packet.stream_index] = max(ends[packet.stream_index], pts + (packet.duration or 0))
                if packet.stream_index == track.index:
                    # In files that were joined end to end, the clock starts again.
                    went_back = previous_dts is not None and packet.dts is not None and packet.dts < previous_dts
                    if went_back and packet.is_keyframe:
                        latest = max(packets[-64:])
                        shift = latest.pts + max(latest.duration, 1) - pts
                    previous_dts = packet.dts
                    packets.append(Packet(pts + shift, packet.duration or 0, packet.is_keyframe, packet.is_discard))
                    if len(packets) % 1024 == 0:
                        self.check_length((pts + shift - packets[0].pts) * track.time_base - 1, self.kind)
            end = max((float(ticks * container.streams[i].time_base) for i, ticks in ends.items()), default=0.0)
            if packets:
                self.check_length((packets[-1].pts - packets[0].pts) * track.time_base - 1, self.kind)
        if self._stated_seconds - end > max(0.25, self._stated_seconds / 20):
            raise self.refusal(f"the file is cut off after {end:.1f} of its {self._stated_seconds:.1f} seconds.")
        return packets

    def demux(self, container: Any, *tracks: Any) -> Iterator[Any]:
        for packet in container.demux(*tracks):
            if time.monotonic() > self._deadline:
                limit = self.limits.decode_seconds
                raise BadRequest(f"the file took over the limit of {limit:g} seconds to decode.", "decode_timeout")
            if packet.size:
                yield packet

    def check_length(self, seconds: float, kind: str) -> None:
        max_seconds = self.limits.max_video_seconds if kind == "video" else self.limits.max_audio_seconds
        # Encoders round a length up to whole packets.
        if seconds > max_seconds + 0.2:
            advice = "" if kind == self.kind else " Set use_audio to false to leave it out."
            raise BadRequest(
                f"the {kind} is longer than the limit of {max_seconds:g} seconds.{advice}", f"{kind}_too_long"
            )

    def refusal(self, cause: str) -> BadRequest:
        return BadRequest(cause, f"invalid_{self.kind}")


def decoded(codec: Any, packet: Any) -> list[Any]:
    """Returns a packet's frames. A damaged packet is skipped, as a player does. None flushes the decoder."""
    import av

    try:
        return list(codec.decode(packet))
    except av.FFmpegError:
        return []
