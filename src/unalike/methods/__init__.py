"""Every built-in method, as a function of its options. Join them with `+`."""

from unalike.methods.baselines import *
from unalike.methods.drift import *
from unalike.methods.personal import *
from unalike.methods.server_optimisers import *
