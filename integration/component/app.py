"""The WASI 0.2 component that the tests run. Its arguments are a list of VERB=ARGUMENT, and it prints a line for each.

A step that fails prints "failed", and its reason on stderr. The steps method, header, body, fill and connect-timeout shape
the next request, and print nothing.
"""

import encodings.idna  # The socket module loads it on demand, but only what is imported now is part of the component.
import hashlib
import os
import socket
import sys
import time
from string import Template
from urllib.parse import urlsplit

from componentize_py_types import Err
from wit_world import exports
from wit_world.imports import environment, outgoing_handler, streams
from wit_world.imports import exit as wasi_exit
from wit_world.imports import wasi_http_types as http

METHODS = {"GET": http.Method_Get(), "POST": http.Method_Post(), "PUT": http.Method_Put(), "DELETE": http.Method_Delete()}
SCHEMES = {"http": http.Scheme_Http(), "https": http.Scheme_Https()}

# blocking-write-and-flush takes no more than this.
WRITE_LIMIT = 4096


class Request:
    def __init__(self):
        self.method = "GET"
        self.headers = []
        self.body = b""
        self.options = None

    def send(self, url):
        """Yields the response's status, and then each piece of its body as it arrives."""
        parts = urlsplit(url)
        request = http.OutgoingRequest(http.Fields.from_list(self.headers))
        request.set_method(METHODS[self.method])
        request.set_scheme(SCHEMES[parts.scheme])
        request.set_authority(parts.netloc)
        request.set_path_with_query(url.partition(parts.netloc)[2] or "/")
        body = request.body()
        future = outgoing_handler.handle(request, self.options)
        with body.write() as stream:
            for start in range(0, len(self.body), WRITE_LIMIT):
                stream.blocking_write_and_flush(self.body[start:start + WRITE_LIMIT])
        http.OutgoingBody.finish(body, None)

        with future.subscribe() as ready:
            ready.block()
        outcome = future.get().value
        if isinstance(outcome, Err):
            raise outcome
        with outcome.value as response, response.consume() as incoming, incoming.stream() as stream:
            yield response.status()
            while True:
                try:
                    piece = stream.blocking_read(1 << 16)
                except Err as error:
                    if isinstance(error.value, streams.StreamError_Closed):
                        return
                    raise
                yield piece


def say(text, end="\n"):
    print(text, end=end, flush=True)


class Run(exports.Run):
    def run(self):
        self.variables = dict(environment.get_environment())
        self.request = Request()
        self.kept = []
        for step in environment.get_arguments()[1:]:
            if step == "fail":
                raise Err(None)
            verb, _, argument = step.partition("=")
            try:
                text = self.do(verb, argument)
            except (OSError, Err) as error:
                print(f"{step}: {error!r}", file=sys.stderr, flush=True)
                text = "failed"
            if text is not None:
                say(text)

    def send(self, url):
        request, self.request = self.request, Request()
        response = request.send(url)
        return next(response), response

    def do(self, verb, argument):
        match verb:
            case "args":
                return " ".join(environment.get_arguments())
            case "env":
                return self.variables.get(argument, "")
            case "environ":
                return " ".join(f"{name}={value}" for name, value in self.variables.items())
            case "cwd":
                return str(environment.initial_cwd())
            case "stdin":
                return sys.stdin.read()
            case "await":
                say("ready")
                sys.stdin.readline()
                return "resumed"
            case "read":
                with open(argument) as file:
                    return file.read()
            case "write":
                with open(argument, "w") as file:
                    file.write("by the module")
                return "written"
            case "link":
                os.symlink(*argument.split(","))
                return "linked"
            case "list":
                return " ".join(sorted(os.listdir(argument)))
            case "dial":
                host, _, port = argument.rpartition(":")
                with socket.socket() as connection:
                    connection.connect((host, int(port)))
                return "connected"
            case "lookup":
                return socket.getaddrinfo(argument, 80, socket.AF_INET)[0][4][0]
            case "connect-timeout":
                self.request.options = http.RequestOptions()
                self.request.options.set_connect_timeout(int(argument) * 1_000_000)
            case "method":
                self.request.method = argument
            case "header":
                name, _, value = Template(argument).substitute(self.variables).partition(":")
                self.request.headers.append((name, value.encode()))
            case "body":
                self.request.body = argument.encode()
            case "fill":
                self.request.body = b"x" * int(argument)
            case "fetch":
                status, pieces = self.send(argument)
                return f"{status} {b''.join(pieces).decode().strip()}"
            case "download":
                status, pieces = self.send(argument)
                size, digest = 0, hashlib.sha256()
                for piece in pieces:
                    size += len(piece)
                    digest.update(piece)
                return f"{status} {size} {digest.hexdigest()}"
            case "stream":
                status, pieces = self.send(argument)
                say(status)
                for piece in pieces:
                    say(piece.decode(), end="")
            case "take":
                self.kept.extend(b"x" * (1 << 20) for _ in range(int(argument)))
                return verb
            case "spin":
                say("ready")
                while True:
                    pass
            case "idle":
                say("ready")
                time.sleep(24 * 60 * 60)
            case "exit":
                wasi_exit.exit_with_code(int(argument))
            case "trap":
                os.abort()
            case _:
                return verb
        return None
