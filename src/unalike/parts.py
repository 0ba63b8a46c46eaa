"""All that is needed to write a method."""

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.model import Model
from unalike.core.params import Params
from unalike.core.part import Codec, Driver, Part, Reducer, Router, task
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.training import Phase, Step

__all__ = [
    "Channel",
    "Client",
    "Codec",
    "Driver",
    "Method",
    "Model",
    "Params",
    "Part",
    "Phase",
    "Reducer",
    "Replies",
    "Router",
    "Server",
    "Step",
    "method",
    "needs",
    "task",
]
