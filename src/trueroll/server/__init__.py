"""The HTTP server: every protocol's routes over one Backend."""

from trueroll.server.runner import Runner, bind
from trueroll.server.service import Service
from trueroll.server.settings import Limits, Settings
