"""A site's SuperNode. It opens no port, and fetches nothing but letters."""

import logging
import ssl
import time
from collections.abc import Callable
from http import HTTPStatus

import httpx
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_MAX_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from unalike.backends.flower import envelopes
from unalike.backends.flower.keys import Invitation
from unalike.core.errors import InputError

log = logging.getLogger("unalike")

_PAUSES = (0.05, 2.0)
_REFUSALS = {
    HTTPStatus.FORBIDDEN: "does not know this invitation. Ask for a new one",
    HTTPStatus.UNAUTHORIZED: "refuses this site's signature. Set this machine's clock right",
    HTTPStatus.CONFLICT: "has been joined by another process with this invitation",
}


def client_for(server: str, invitation: Invitation) -> FleetHttpClient:
    """It trusts the invitation's certificate alone, under whatever name the server is reached."""
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.check_hostname = False
    trust.load_verify_locations(cadata=invitation.certificate)
    signer = NodeAuthHttpInterceptor(invitation.key, invitation.key.public_key())
    address = envelopes.written(*envelopes.host_and_port(server))
    client = FleetHttpClient(
        f"https://{address}", interceptors=[signer], verify=trust, timeout=6 * envelopes.HOLD
    )
    client._client.follow_redirects = False
    return client


class SuperNode:
    """Answers letters, and connects again whenever the coordinator has been away.

    Args:
        wait: The seconds after which to give up on an absent coordinator; None for never.
    """

    def __init__(self, server: str, invitation: Invitation, wait: float | None) -> None:
        self._server, self._wait = server, wait
        self._client = client_for(server, invitation)
        self._key = public_key_to_bytes(invitation.key.public_key())
        self._node: Node | None = None
        self._last: Message | None = None

    def serve(self, answer: Callable[[bytes], bytes], ended: Callable[[], bool]) -> None:
        """Answer letters until the work has `ended`."""
        lost: float | None = None
        with self._client:
            while not ended():
                try:
                    self._connect()
                    lost = None
                    self._turn(answer)
                except (httpx.TransportError, httpx.HTTPStatusError) as error:
                    self._check(error)
                    if lost is None and self._node is None:
                        log.info("Waiting for the coordinator at %s.", self._server)
                        lost = time.monotonic()
                    self._node, away = None, time.monotonic() - (lost or time.monotonic())
                    if self._wait is not None and away > self._wait:
                        raise OSError(f"No coordinator answers at {self._server}.") from error
                    time.sleep(min(max(away / 10, _PAUSES[0]), _PAUSES[1]))

    def _connect(self) -> None:
        if self._node is None:
            asked = ActivateNodeRequest(
                public_key=self._key, heartbeat_interval=HEARTBEAT_MAX_INTERVAL
            )
            self._node = Node(node_id=self._client.ActivateNode(asked).node_id)
            log.info("Connected to %s.", self._server)

    def _turn(self, answer: Callable[[bytes], bytes]) -> None:
        pulled = self._client.PullMessages(PullMessagesRequest(node=self._node))
        for letter in map(message_from_proto, pulled.messages_list):
            # A letter that comes again, since its answer was lost, is not worked on twice.
            ticket = letter.metadata.message_id
            if self._last is None or self._last.metadata.reply_to_message_id != ticket:
                self._last = envelopes.answer(answer(envelopes.content(letter)), letter)
            pushed = PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(self._last)],
                message_object_trees=[ObjectTree(object_id=envelopes.NO_OBJECT)],
            )
            self._client.PushMessages(pushed)

    def _check(self, error: httpx.HTTPError) -> None:
        """Raise what no further attempt would mend."""
        if isinstance(error, httpx.HTTPStatusError):
            status = error.response.status_code
            # A coordinator that has restarted has given its nodes new numbers.
            renumbered = status == HTTPStatus.UNAUTHORIZED and self._node is not None
            if status in _REFUSALS and not renumbered:
                raise InputError(f"{self._server} {_REFUSALS[HTTPStatus(status)]}.") from error
        elif "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise InputError(f"{self._server} is not this invitation's coordinator.") from error
