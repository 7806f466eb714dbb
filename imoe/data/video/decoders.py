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
from av.video.reformatter import VideoReformatter

_KEPT_BYTES = 64 << 20  # The packets of a larger file are read a second time instead of being held.
_TIMED_FORMATS = {'mov', 'matroska'}  # These store when each picture is shown. AVI, for one, does not.
_TIMED_CODECS = {'h264', 'hevc', 'vp9', 'av1'}  # One picture per packet.


class Damaged(Exception):
    """The file is not a whole video."""


class Video:
    """An open file, with a table of its packets. Making the table decodes nothing.

    Attributes:
        length: The number of frames. Packets are counted, since headers can be wrong.
        rate: The average number of frames per second.
    """

    def __init__(self, path: str, files: ExitStack) -> None:
        self._path, self._files = path, files
        stream = self._open()
        self._codec, self._converter = stream.codec_context, VideoReformatter()
        self._codec.thread_count = 1  # Loader workers are the parallelism.
        self._size = {'width': stream.width, 'height': stream.height}
        self._kept: list[av.Packet] | None = [] if 0 < stream.container.size <= _KEPT_BYTES else None
        self._times: list[Any] = []
        self._keys, shown = [], []
        self._closed_groups = self._codec.name in ('h264', 'vp9')
        for number, packet in enumerate(_packets_of(stream)):
            self._times.append(packet.pts)
            if packet.is_keyframe:
                self._keys.append(number)
                self._closed_groups &= self._codec.name != 'h264' or _is_idr(packet, self._codec.extradata)
            if not packet.is_discard:  # An edit list hides these, but later pictures may refer to them.
                shown.append(number)
            if self._kept is not None:
                self._kept.append(packet)
        if not shown:
            raise Damaged('it has no frames')
        _check_whole(stream, self._times)
        self.length, self.rate = len(shown), float(stream.average_rate or stream.guessed_rate or 30)
        self._packet_of_frame = self._order(stream, shown)

    def read(self, numbers: Sequence[int], backend: str) -> list[np.ndarray] | None:
        """Upright RGB frames for ascending ``numbers``, or None if ``length`` had to be corrected."""
        frames = None
        if self._packet_of_frame:
            # Whether a failure means damage is for the plain way to say.
            with suppress(av.FFmpegError, Damaged):
                frames = self._read_with_decord(numbers) if backend == 'decord' else None
                frames = frames or self._read_needed_packets(numbers)
        return frames or self._read_from_start(numbers)

    def _open(self) -> Any:
        # A playlist that is named like a video must not reach the network.
        options = {'protocol_whitelist': 'file'}
        container = av.open(f'file:{self._path}', container_options=options, metadata_errors='ignore')
        stream = self._files.enter_context(container).streams.best('video')
        if stream is None or stream.codec_context is None:
            raise Damaged('it has no video stream that can be decoded')
        return stream

    def _order(self, stream: Any, shown: list[int]) -> list[int]:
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
        return _packets_of(self._open()) if self._kept is None else iter(self._kept)

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        frames = self._codec.decode(packet)
        if any(frame.is_corrupt for frame in frames):
            raise Damaged('a frame is damaged')
        return frames

    def _read_needed_packets(self, numbers: Sequence[int]) -> list[np.ndarray] | None:
        """Decode from the key frame before each wanted frame up to that frame, and nothing in between."""
        wanted, needed = [self._packet_of_frame[number] for number in numbers], set[int]()
        for last in wanted:
            # In an open group, a frame shown before its key frame depends on the group before.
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
            raise Damaged('none of its frames can be decoded')
        self.length, self._packet_of_frame = number + 1, []  # Some packets held no picture.
        return None

    def _read_with_decord(self, numbers: Sequence[int]) -> list[np.ndarray] | None:
        """None for the files in which decord would seek to the wrong frame or give other pixels."""
        if not self._closed_groups or self.length < len(self._times) or self._codec.pix_fmt != 'yuv420p':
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
        pixels = self._converter.reformat(frame, format='rgb24', threads=1, **self._size).to_ndarray()
        matrix = frame.side_data.get('DISPLAYMATRIX')
        if matrix is None:
            return pixels
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):  # The stored (x, y) is shown at (ax + cy, bx + dy).
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _packets_of(stream: Any) -> Iterator[av.Packet]:
    """The packets from the first key frame on. A recording that began earlier has no pictures there."""
    started = False
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise Damaged('it is cut short or has lost data')
        started |= packet.is_keyframe
        if started and packet.size:
            yield packet


def _check_whole(stream: Any, times: list[Any]) -> None:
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
        raise Damaged('it is cut short')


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


def _answer(pipe: BinaryIO, path: str, backend: str) -> None:
    """Tell the length, hear which frames are wanted, and send them."""
    try:
        with ExitStack() as files:
            video, frames = Video(path, files), None
            while frames is None:
                _send(pipe, length=video.length, rate=video.rate)
                frames = video.read(json.loads(pipe.readline()), backend)
        shape = np.shape(frames[0])
        if any(frame.shape != shape for frame in frames):
            raise Damaged('its frames differ in shape')
    except Exception as error:  # A damaged file can make a library raise anything.
        _send(pipe, error=getattr(error, 'strerror', None) or str(error) or type(error).__name__)
    else:
        _send(pipe, frames, shape=[len(frames), *shape])


def _exit_with_owner() -> None:
    """The owner's end of the socket closes however it dies, also while a decoder here is stuck."""
    poll = select.poll()
    poll.register(0, select.POLLHUP)
    poll.poll()
    os._exit(0)


def _serve(backend: str) -> None:
    threading.Thread(target=_exit_with_owner, daemon=True).start()
    pipe: Any = socket.socket(fileno=0).makefile('rwb')
    if backend == 'decord':
        decord = importlib.import_module('decord')
        decord.logging.set_level(decord.logging.QUIET)
    gc.freeze()  # Makes the collection after each video cheap.
    with suppress(ConnectionError):
        _send(pipe)
        for line in pipe:
            _answer(pipe, json.loads(line), backend)
            gc.collect()  # A frame and its side data refer to each other, and would pile up.
    os._exit(0)


if __name__ == '__main__':
    _serve(sys.argv[1])
