"""Streams, capture and graphs, by the rules of CUDA's programming guide and of CuPy.

Work runs at once, but what a GPU leaves to chance is a fault here: two streams that use one
buffer with no wait between them, and a graph whose buffers have been freed.
"""

import threading
import weakref

from .machine import CUDARuntimeError, KernelFault, allocation_of, machine

_INVALIDATED = "cudaErrorStreamCaptureInvalidated: operation failed due to a previous error"
_streams = weakref.WeakValueDictionary()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self._blocking = 0 if null else id(self), not non_blocking
        self._captured, self._spoilt = None, False
        _streams[self.ptr] = self

    def __enter__(self):
        _entered.streams.append(self)
        return self

    def __exit__(self, *error):
        _entered.streams.pop()

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        if self._captured is not None:
            raise CUDARuntimeError("cudaErrorIllegalState: the stream is capturing already")
        self._captured, self._spoilt = [], False

    def end_capture(self):
        captured, self._captured = self._captured, None
        if captured is None or self._spoilt:
            raise CUDARuntimeError(_INVALIDATED)
        return Graph(captured)

    def synchronize(self):
        wait([self])


class Graph:
    """Arguments are frozen, and nothing is kept alive."""

    def __init__(self, nodes):
        self._nodes = nodes

    def launch(self, stream=None):
        stream = stream or get_current_stream()
        if stream._captured is not None:
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported: not permitted")
        nodes = [(work, [memory() for memory in used]) for work, used in self._nodes]
        if any(None in used for _, used in nodes):
            raise KernelFault("a graph uses memory that has been freed")
        _submit(stream, nodes)
        machine.replays += 1


class _Entered(threading.local):
    def __init__(self):
        self.streams = [_DEFAULT]


_DEFAULT = Stream(null=True)
_entered = _Entered()


def get_current_stream():
    return _entered.streams[-1]


def named(pointer):
    return _streams[pointer]


def capturing(stream=None):
    return (stream or get_current_stream())._captured is not None


def enqueue(work, arrays, stream=None):
    """Run `work`, or capture it. It may touch only the memory of these arrays."""
    stream, used = stream or get_current_stream(), list(map(allocation_of, arrays))
    if not capturing(stream):
        if not stream.ptr:
            _spoil([other for other in _all() if other._blocking], "Implicit")
        _submit(stream, [(work, used)])
    elif stream._spoilt:
        raise CUDARuntimeError(_INVALIDATED)
    else:
        stream._captured.append((work, list(map(weakref.ref, used))))


def wait(streams=None):
    """For these streams, or for the whole device."""
    _spoil(streams or _all(), "Unsupported")
    machine.synchronisations += 1
    for pointer in [stream.ptr for stream in streams] if streams else list(machine.unfinished):
        machine.unfinished.pop(pointer, None)


def refuse_capture(error):
    if capturing():
        raise error


def _all():
    return list(_streams.values())


def _spoil(streams, why):
    for stream in filter(capturing, streams):
        stream._spoilt = True
        raise CUDARuntimeError(f"cudaErrorStreamCapture{why}: not permitted while capturing")


def _submit(stream, nodes):
    if machine.launches >= machine.fails_after:
        raise CUDARuntimeError("cudaErrorLaunchTimeout: the launch timed out and was terminated")
    machine.launches += 1
    for work, used in nodes:
        if any(memory.device != machine.current for memory in used):
            raise KernelFault("an argument is on another GPU")
        for other, busy in machine.unfinished.items():
            if other != stream.ptr and any(memory in busy for memory in used):
                raise KernelFault("two streams use one buffer, with no wait between them")
        machine.unfinished[stream.ptr].update(used)
        work()
