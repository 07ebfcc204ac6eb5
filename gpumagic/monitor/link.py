"""Sockets of our own to an ipyparallel cluster. Every use of a client's private parts is here.

Going through the client would add to its history, and make its `wait()` wait for our requests.
"""

import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import zmq

Message = dict[str, Any]


def engines_of(client: Any) -> dict[int, str] | None:
    """The registered engines' addresses by id, or None once the client is closed."""
    # The client's thread changes the mapping, and dict.copy is atomic.
    return None if client._closed else dict.copy(client._engines)


class Link:
    """A connection to the engines, for one thread at a time."""

    def __init__(self, client: Any) -> None:
        self._session = client.session.clone()
        # Under another name, the client ignores the output that our requests cause.
        self._session.session = str(uuid.uuid4())
        self._shell = _connect_like(client._mux_socket, client)
        self._control = _connect_like(client._control_socket, client)
        self._poller = zmq.Poller()
        for socket in (self._shell, self._control):
            self._poller.register(socket, zmq.POLLIN)
            weakref.finalize(self, socket.close)

    def evaluate(self, address: str, expression: str) -> str:
        """Queues an expression behind the engine's cells, and returns the request's id."""
        content = {
            "code": "",
            "silent": True,
            "store_history": False,
            "allow_stdin": False,
            "stop_on_error": False,
            "user_expressions": {"value": expression},
        }
        return self._send(self._shell, address, "execute_request", content)

    def control(self, address: str, kind: str) -> str:
        return self._send(self._control, address, kind, {})

    def replies(self, seconds: float) -> Iterator[tuple[str, Message]]:
        """Request ids and their replies' contents. Waits only for the first."""
        while ready := self._poller.poll(int(seconds * 1000)):
            seconds = 0
            for socket, _ in ready:
                _, message = self._session.recv(socket)
                content = message["content"]
                value = content.get("user_expressions", {}).get("value", content)
                yield message["parent_header"]["msg_id"], value

    def _send(self, socket: Any, address: str, kind: str, content: Message) -> str:
        return str(self._session.send(socket, kind, content, ident=address.encode())["msg_id"])


def _connect_like(model: Any, client: Any) -> Any:
    """Returns a new socket that is connected to the same endpoint as the client's `model`."""
    # The client's own endpoint, unlike the connection file's, leads through its SSH tunnel.
    socket: Any = zmq.Context.instance().socket(zmq.DEALER)
    socket.linger = 0
    socket.sndhwm = 0  # a send never blocks
    if client.curve_serverkey:
        socket.curve_serverkey = client.curve_serverkey
        socket.curve_publickey = client.curve_publickey
        socket.curve_secretkey = client.curve_secretkey
    socket.connect(model.last_endpoint.decode())
    return socket
