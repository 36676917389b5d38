"""A VM's name server. It answers from the host's own resolver, for the names that are allowed."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address

import dns.exception
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from agentenv_gym.network.policy import Policy

_MAX_QUERY_BYTES = 1232
_MAX_ANSWERS = 16
_MAX_OPENED_ADDRESSES = 4096


class Resolver:
    """Under an allow-list, an address is opened to the VM just before it is told of it."""

    def __init__(
        self, listener: socket.socket, policy: Policy, allow: Callable[[set[IPv4Address]], None]
    ) -> None:
        self._listener, self._policy, self._allow = listener, policy, allow
        self.refusals = 0
        """How many of the VM's questions have been about a name that it may not know."""
        self._opened: set[IPv4Address] = set()
        self._lock = threading.Lock()
        self._is_closed = False
        threading.Thread(target=self._serve, name="agentenv-dns", daemon=True).start()

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._is_closed = True
            # This wakes the thread, although it fails on a socket that has no peer.
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._listener:
            # A restored guest may still know what its parent was told.
            for name in self._policy.names:
                self._look_up(name)
            while not self._is_closed:
                with suppress(OSError, ValueError, dns.exception.DNSException):
                    query, guest = self._listener.recvfrom(_MAX_QUERY_BYTES)
                    self._listener.sendto(self._answer(dns.message.from_wire(query)), guest)

    def _answer(self, query: dns.message.Message) -> bytes:
        (question,) = query.question
        reply = dns.message.make_response(query, recursion_available=True)
        addresses = self._look_up(question.name.to_text(omit_final_dot=True).lower())
        if not addresses:
            self.refusals += 1
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            texts = map(str, addresses)
            reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", *texts))
        return reply.to_wire()

    def _look_up(self, name: str) -> list[IPv4Address]:
        addresses = [] if self._is_closed else self._policy.resolve(name)[:_MAX_ANSWERS]
        new = set() if self._policy.is_public else set(addresses) - self._opened
        with self._lock:
            if new and not self._is_closed and len(self._opened) < _MAX_OPENED_ADDRESSES:
                self._allow(new)
                self._opened |= new
        return addresses
