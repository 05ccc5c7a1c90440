"""The only way out of a machine: a relay to one server, which a test can cut and mend."""

import socket
import threading
from contextlib import suppress


class Link:
    """Relays each connection to `listener`, which is inside a machine, to `port` out here.

    A cut link is a black hole: nothing crosses it, not even the end of a connection, and nobody
    gets an error. Once it is mended, all that was sent meanwhile arrives late, as with TCP.
    """

    def __init__(self, listener, port):
        self._listener, self._port = listener, port
        self._whole = threading.Event()
        self._whole.set()
        self._lock = threading.Lock()
        self._sockets = {listener}
        self._is_closed = False
        _in_thread(self._accept)

    def cut(self):
        self._whole.clear()

    def mend(self):
        self._whole.set()

    def close(self):
        """End every connection. What a cut has held back is lost."""
        with self._lock:
            self._is_closed = True
            _hang_up(*self._sockets)
        self._whole.set()

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                _in_thread(self._serve, self._listener.accept()[0])

    def _serve(self, near):
        with near, socket.socket() as far, suppress(OSError):
            self._wait_whole()
            far.connect(("127.0.0.1", self._port))
            with self._lock:
                if self._is_closed:
                    return
                self._sockets |= {near, far}
            replies = _in_thread(self._pump, far, near)
            self._pump(near, far)
            replies.join()
            with self._lock:
                self._sockets -= {near, far}

    def _pump(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._wait_whole()
                sink.sendall(data)
        self._whole.wait()
        _hang_up(sink)

    def _wait_whole(self):
        self._whole.wait()
        if self._is_closed:
            raise ConnectionAbortedError


def _hang_up(*sockets):
    """Unlike `close`, this wakes the threads that are blocked on them."""
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
