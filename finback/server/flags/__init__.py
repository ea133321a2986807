"""The server's command line. The names are SGLang's, and vLLM's are aliases of them."""

from finback.server.flags.parser import server_parser
from finback.server.flags.settle import parse_options
from finback.server.flags.values import json_object, number_in

__all__ = ["json_object", "number_in", "parse_options", "server_parser"]
