"""A VM's name server. It answers from the host's own resolver, for the names that are allowed."""

import logging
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

from agentenv_gym.host import threads
from agentenv_gym.network.policy import Policy

logger = logging.getLogger(__name__)

_MAX_QUERY_BYTES = 1232
_MAX_ANSWERS = 16
_MAX_OPENED_ADDRESSES = 4096


class Resolver:
    """A DNS server for one VM, on a thread of its own.

    Under an allow-list, it opens each address in the firewall just before it answers with it.
    """

    def __init__(
        self, listener: socket.socket, policy: Policy, allow: Callable[[set[IPv4Address]], None]
    ) -> None:
        self._listener, self._policy, self._allow = listener, policy, allow
        self.refusals = 0
        """How many of the VM's queries have been answered with NXDOMAIN."""
        self.failure = ""
        """Why an address that the VM may reach could not be opened, if that has happened."""
        self._opened: set[IPv4Address] = set()
        self._lock = threading.Lock()
        self._is_closed = False
        threads.start("dns", self._serve)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            # On an unconnected socket this fails with ENOTCONN, but it still wakes the thread.
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with self._listener:
            # A restored guest may use addresses that it resolved before its snapshot, so the listed
            # names are opened in advance.
            for name in self._policy.names:
                with threads.logging_failures("dns"):
                    self._look_up(name)
            while not self._is_closed:
                with threads.logging_failures("dns"):
                    self._serve_one()

    def _serve_one(self) -> None:
        try:
            query, guest = self._listener.recvfrom(_MAX_QUERY_BYTES)
            self._listener.sendto(self._answer(dns.message.from_wire(query)), guest)
        except (OSError, ValueError, dns.exception.DNSException) as error:
            # The guest can send anything, and `close` causes an empty read.
            logger.debug("Dropped a DNS query: %r", error)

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
                try:
                    self._allow(new)
                except Exception as error:
                    self.failure = repr(error)
                    raise
                self._opened |= new
        return addresses
