"""The program of the decoder process: frames by number, through PyAV or decord.

Frame n is the nth picture that decoding from the start gives. Every short cut here is taken only where it
keeps that meaning. The file imports nothing of imoe, so the process starts without torch.
"""

import gc
import importlib
import json
import os
import select
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import av
import numpy as np
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

MAX_FRAMES = 1_000_000  # Nine hours at 30 a second.

_KEPT_BYTES = 64 << 20  # The packets of a larger file are read a second time instead of being held.
_TIMED_FORMATS = {'mov', 'matroska'}  # These store when each picture is shown. AVI, for one, does not.
_TIMED_CODECS = {'h264', 'hevc', 'vp9', 'av1'}  # One picture per packet.
_IMAGE_CODECS = {'mjpeg', 'png', 'bmp', 'tiff', 'webp'}
_ALPHA_DECODERS = {'vp8': 'libvpx', 'vp9': 'libvpx-vp9'}  # FFmpeg's own ignore the alpha of a WebM file.
_HDR_TRANSFERS = {16, 18}  # PQ and HLG, as ITU-T H.273 numbers them.


class DamagedVideo(Exception):
    """The file is not a whole video, or is past a limit."""


class Video:
    """An open file, with a table of its packets. Making the table decodes nothing.

    Attributes:
        length: The number of frames. Packets are counted, since headers can be wrong.
        rate: The average number of frames per second.
        seconds: When each frame appears, and then when the last one ends. Empty if ``rate`` tells that.
        tags: What a player needs to know of the frames that were read.
    """

    _codec: Any

    def __init__(self, path: str, files: ExitStack, max_frame_pixels: int = 2**31 - 1) -> None:
        self._path, self._files, self._max_frame_pixels = path, files, max_frame_pixels
        stream, shown = self._find_video()
        _check_not_truncated(stream, self._times)
        self._converter = VideoReformatter()
        self._size = {'width': stream.width, 'height': stream.height}
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._is_only_video = len(stream.container.streams.video) == 1
        self._format: str | None = None
        self.frame_pixels = stream.width * stream.height
        self.tags = {'pixel_aspect': self._pixel_aspect, 'hdr': self._codec.color_trc in _HDR_TRANSFERS}
        self.length, self.rate = len(shown), float(stream.average_rate or stream.guessed_rate or 30)
        self.seconds = self._timestamps(stream, shown)
        self._packet_of_frame = self._packet_order(stream, shown)
        if _has_separate_alpha(stream):
            self._codec = av.CodecContext.create(_ALPHA_DECODERS[self._codec.name], 'r')
            self._closed_gops = False  # Keeps it from decord.
        self._codec.thread_count = 1  # Loader workers are the parallelism.
        self._codec.options = {'max_pixels': str(max_frame_pixels)}  # Frames may grow within a stream.

    def read(self, numbers: Sequence[int], backend: str) -> list[np.ndarray] | None:
        """Upright RGB or RGBA frames for ascending ``numbers``, or None if ``length`` had to be corrected."""
        frames = None
        if self._packet_of_frame:
            # Whether a failure means damage is left to sequential decoding.
            with suppress(av.FFmpegError, DamagedVideo):
                frames = self._read_with_decord(numbers) if backend == 'decord' else None
                frames = frames or self._read_needed_packets(numbers)
        return frames or self._read_from_start(numbers)

    def _open(self) -> Any:
        # A playlist that is named like a video must not reach the network.
        options = {'protocol_whitelist': 'file'}
        # Opening decodes the first frames.
        decoding = {'max_pixels': str(self._max_frame_pixels)}
        container = av.open(
            f'file:{self._path}', options=decoding, container_options=options, metadata_errors='ignore'
        )
        return self._files.enter_context(container)

    def _find_video(self) -> tuple[Any, list[int]]:
        """The best stream that is no cover picture, and the packets of its frames."""
        container = self._open()
        best = container.streams.best('video')
        streams = [stream for stream in container.streams.video if stream.codec_context is not None]
        if not streams:
            raise DamagedVideo('it has no video stream that can be decoded')
        streams = [stream for stream in streams if not stream.disposition & Disposition.attached_pic]
        streams.sort(key=lambda stream: stream.index != best.index)
        for tried, stream in enumerate(streams):
            if tried:
                stream = self._open().streams[stream.index]
            shown = self._list_packets(stream)
            # Some programs store the cover as a track of one frame.
            is_still = self._codec.name in _IMAGE_CODECS and len(container.streams) > 1
            is_last = tried == len(streams) - 1
            if len(shown) > 1 or (is_last and not is_still):
                return stream, shown
        raise DamagedVideo('it has a cover picture, but no video')

    def _list_packets(self, stream: Any) -> list[int]:
        """Make the table of a stream. Returns the numbers of the packets that are shown."""
        if stream.width * stream.height > self._max_frame_pixels:
            raise DamagedVideo(
                f'its frames have {stream.height:,} x {stream.width:,} pixels, '
                f'and the limit is {self._max_frame_pixels:,} in all'
            )
        self._stream_index, self._codec = stream.index, stream.codec_context
        self._kept: list[av.Packet] | None = [] if 0 < stream.container.size <= _KEPT_BYTES else None
        self._times: list[Any] = []
        self._decode_times: list[Any] = []
        self._keys, shown = [], []
        self._closed_gops = self._codec.name in ('h264', 'vp9')
        for number, packet in enumerate(_packets_of(stream)):
            if number == MAX_FRAMES:
                raise DamagedVideo(
                    f'it has more frames than the limit of {MAX_FRAMES:,}. Cut it into shorter files'
                )
            self._times.append(packet.pts)
            self._decode_times.append(packet.dts)
            if packet.is_keyframe:
                self._keys.append(number)
                self._closed_gops &= self._codec.name != 'h264' or _is_idr(packet, self._codec.extradata)
            if not packet.is_discard:  # An edit list hides these, but later pictures may refer to them.
                shown.append(number)
            if self._kept is not None:
                self._kept.append(packet)
        if not shown:
            raise DamagedVideo('it has no frames')
        if not stream.width:
            raise DamagedVideo(
                f'its frames are damaged, or have more pixels than the limit of {self._max_frame_pixels:,}'
            )
        self._last_duration = packet.duration or 0
        return shown

    def _timestamps(self, stream: Any, shown: list[int]) -> list[float]:
        """The timestamps for ``seconds``."""
        times = self._decode_times if None in self._times else self._times
        if None in times or len(shown) == 1:
            return []
        seconds = np.sort(np.array(times, float)[shown]) * float(stream.time_base)
        seconds -= seconds[0]
        gaps = np.diff(seconds)
        # Where broadcast streams are joined, the clock jumps or starts again, and players play on.
        may_jump = stream.container.format.flags & av.format.Flags.ts_discont.value
        if not gaps.any() or (may_jump and (gaps.max() > 10 or not gaps.all())):
            return []
        last = max(self._last_duration * float(stream.time_base), 1 / self.rate)
        seconds = np.append(seconds, seconds[-1] + last)
        return [] if _is_constant(seconds, self.rate) else seconds.tolist()

    def _packet_order(self, stream: Any, shown: list[int]) -> list[int]:
        """The packet that holds each frame, or nothing if only decoding can tell."""
        times = self._times
        if (
            stream.container.format.name.split(',')[0] not in _TIMED_FORMATS
            or (self._codec.codec.canonical_name not in _TIMED_CODECS and len(self._keys) < len(times))
            or len(set(times) - {None}) < len(times)
        ):
            return []
        order = sorted(shown, key=times.__getitem__)
        return order if times[order[0]] >= times[0] else []  # Else it needs pictures that were cut off.

    def _packets(self) -> Iterator[av.Packet]:
        self._codec.flush_buffers()
        self._codec.skip_frame = 'DEFAULT'
        if self._kept is None:
            return _packets_of(self._open().streams[self._stream_index])
        return iter(self._kept)

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        frames = self._codec.decode(packet)
        if any(frame.is_corrupt for frame in frames):
            raise DamagedVideo('a frame is damaged')
        return frames

    def _read_needed_packets(self, numbers: Sequence[int]) -> list[np.ndarray] | None:
        """Decode from the key frame before each wanted frame up to that frame, and nothing in between."""
        wanted, needed = [self._packet_of_frame[number] for number in numbers], set[int]()
        for last in wanted:
            # In an open GOP, a frame shown before its key frame depends on the GOP before.
            first = max(key for key in self._keys if key <= last and self._times[key] <= self._times[last])
            needed.update(range(first, last + 1))
        found: dict[Any, Any] = dict.fromkeys(self._times[number] for number in wanted)
        for number, packet in zip(range(max(needed) + 1), self._packets(), strict=False):
            if number not in needed:
                continue
            if self._codec.name == 'h264':  # In HEVC, higher layers may refer to a "non-reference" picture.
                self._codec.skip_frame = 'DEFAULT' if packet.pts in found else 'NONREF'
            frames = self._decode(packet)
            if number + 1 not in needed:
                frames += self._decode(None)
                self._codec.flush_buffers()
            found |= {frame.pts: self._pixels(frame) for frame in frames if frame.pts in found}
        return None if any(pixels is None for pixels in found.values()) else list(found.values())

    def _frames(self) -> Iterator[av.VideoFrame]:
        for packet in self._packets():
            yield from self._decode(packet)
        yield from self._decode(None)

    def _read_from_start(self, numbers: Sequence[int]) -> list[np.ndarray] | None:
        wanted, found, number = set(numbers), [], -1
        for number, frame in enumerate(self._frames()):
            if number in wanted:
                found.append(self._pixels(frame))
            if len(found) == len(wanted):
                return found
        if number < 0:
            raise DamagedVideo('none of its frames can be decoded')
        self.length, self._packet_of_frame = number + 1, []  # Some packets held no picture.
        self.seconds = self.seconds[-self.length - 1 :]  # Those are the first, whose references were cut off.
        return None

    def _read_with_decord(self, numbers: Sequence[int]) -> list[np.ndarray] | None:
        """None for the files in which decord would seek to the wrong frame or give other pixels."""
        if not self._closed_gops or self.length < len(self._times) or self._codec.pix_fmt != 'yuv420p':
            return None
        if not self._is_only_video:
            return None
        packets = self._packets()
        first = next(iter(self._decode(next(packets)) or self._decode(None)), None)
        if first is None or 'DISPLAYMATRIX' in first.side_data:
            return None
        decord = sys.modules['decord']
        try:
            # By default decord repeats a neighbour in place of a frame that it cannot decode.
            reader = decord.VideoReader(self._path, num_threads=1, fault_tol=1e-9)
            return list(reader.get_batch(numbers).asnumpy()) if len(reader) == self.length else None
        except Exception:  # Its errors share no narrower base.
            return None

    def _pixels(self, frame: av.VideoFrame) -> np.ndarray:
        if self._format is None:
            has_alpha = any(component.is_alpha for component in frame.format.components)
            self._format = 'rgba' if has_alpha else 'rgb24'
        pixels = self._converter.reformat(frame, format=self._format, threads=1, **self._size).to_ndarray()
        matrix = frame.side_data.get('DISPLAYMATRIX')
        if matrix is None:
            return pixels
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):  # The stored (x, y) is shown at (ax + cy, bx + dy).
            pixels, a, d = pixels.swapaxes(0, 1), c, b
            self.tags['pixel_aspect'] = 1 / self._pixel_aspect
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _packets_of(stream: Any) -> Iterator[av.Packet]:
    """The packets from the first key frame on. A recording that began earlier has no pictures there."""
    started = False
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise DamagedVideo('it is cut short or has lost data')
        started |= packet.is_keyframe
        if started and packet.size:
            yield packet


def _is_constant(seconds: np.ndarray, rate: float) -> bool:
    """Whether frames, and the end of the last, come when a constant frame rate would have them."""
    allowed = 0.05 + 0.0015 * seconds  # Headers give 30 for 29.97.
    allowed[-4:] += 0.2  # Cutting without re-encoding drops B-frames at the end.
    return bool((np.abs(seconds - np.arange(len(seconds)) / rate) <= allowed).all())


def _has_separate_alpha(stream: Any) -> bool:
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    return (
        tags.get('alpha_mode') == '1'
        and _ALPHA_DECODERS.get(stream.codec_context.name) in av.codecs_available
    )


def _check_not_truncated(stream: Any, times: list[Any]) -> None:
    """Refuse a file that ends before its own index or duration says it should."""
    index, container = stream.index_entries, stream.container
    cut = len(index) and index[len(index) - 1].pos >= container.size > 0
    if container.format.name.startswith('matroska') and None not in times:
        with suppress(KeyError, ValueError):
            hours, minutes, seconds = map(float, stream.metadata['DURATION'].split(':'))
            promised = 3600 * hours + 60 * minutes + seconds
            pause = np.diff(sorted(times)).max(initial=0) if len(times) > 1 else np.inf
            cut = (max(times) + 2 * pause) * float(stream.time_base) < 0.9 * promised
    if cut:
        raise DamagedVideo('it is cut short')


def _is_idr(packet: av.Packet, header: bytes | None) -> bool:
    """Whether an H.264 key frame in MP4's framing ends all references to earlier pictures."""
    if not header or len(header) < 5 or header[0] != 1:
        return False
    data, width, at = memoryview(packet), (header[4] & 3) + 1, 0
    while at + width < len(data):
        if data[at + width] & 31 == 5:
            return True
        at += width + int.from_bytes(data[at : at + width], 'big')
    return False


def _send(pipe: BinaryIO, frames: Sequence[np.ndarray] = (), **message: Any) -> None:
    pipe.write(json.dumps(message).encode() + b'\n')
    for frame in frames:
        pipe.write(np.ascontiguousarray(frame).data)
    pipe.flush()


def _handle_request(
    pipe: BinaryIO, backend: str, path: str, max_frame_pixels: int, max_clip_pixels: int
) -> None:
    """Send the length, receive the indices of the wanted frames, and send those frames."""
    try:
        with ExitStack() as files:
            video, frames = Video(path, files, max_frame_pixels), None
            while frames is None:
                _send(pipe, length=video.length, rate=video.rate, seconds=video.seconds)
                numbers = json.loads(pipe.readline())
                if len(numbers) * video.frame_pixels > max_clip_pixels:
                    raise DamagedVideo(
                        f'{len(numbers):,} of its frames exceed the limit of {max_clip_pixels:,} pixels'
                    )
                frames = video.read(numbers, backend)
        shape = np.shape(frames[0])
        if any(frame.shape != shape for frame in frames):
            raise DamagedVideo('its frames differ in shape')
    except Exception as error:  # A damaged file can make a library raise anything.
        _send(pipe, error=getattr(error, 'strerror', None) or str(error) or type(error).__name__)
    else:
        _send(pipe, frames, shape=[len(frames), *shape], tags=video.tags)


def _exit_with_parent() -> None:
    """The parent's end of the socket closes however it dies, also while a decoder here is stuck."""
    poll = select.poll()
    poll.register(0, select.POLLHUP)
    poll.poll()
    os._exit(0)


def _serve(backend: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pipe: Any = socket.socket(fileno=0).makefile('rwb')
    if backend == 'decord':
        decord = importlib.import_module('decord')
        decord.logging.set_level(decord.logging.QUIET)
    gc.freeze()  # Makes the collection after each video cheap.
    with suppress(ConnectionError):
        _send(pipe)
        for line in pipe:
            _handle_request(pipe, backend, *json.loads(line))
            gc.collect()  # A frame and its side data refer to each other, and would pile up.
    os._exit(0)


if __name__ == '__main__':
    _serve(sys.argv[1])
