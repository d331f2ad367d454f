"""usage: use_websocket.py URL

Talks to the tests' WebSocket server with the token in API_KEY, and prints what it answers. It offers compression.
"""

import os
import sys

from websockets.sync.client import connect

with connect(sys.argv[1], additional_headers={"Authorization": "Bearer " + os.environ["API_KEY"]}) as socket:
    for message in "first", ["in ", "fragments"]:
        socket.send(message)
        print(socket.recv(60))
    large = os.urandom(300_000)
    socket.send(large)
    print(socket.recv(60) == large, socket.ping().wait(60))
print(socket.close_code)
