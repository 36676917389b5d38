"""The client of the guest agent. Nothing else on the host builds or reads the wire messages.

guest_client   the agent's operations, as blocking methods
commands       scripts and programs that run to their end   }
streams        live processes and TCP connections           } coroutines, for the thread
transfers      files and trees                              } of `host.event_loop`
calls          one request with its replies, checked        }
channel        the connection, which carries many calls     }
relay          the same calls, made from another process    }
"""

from agentenv_gym.sandbox.vm.client.guest_client import ContainerOptions, Counters, GuestClient

__all__ = ["ContainerOptions", "Counters", "GuestClient"]
