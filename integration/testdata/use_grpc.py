"""usage: use_grpc.py TARGET

Calls the tests' gRPC server in four ways with the token in API_KEY, and prints what it answers.
"""

import os
import queue
import sys

import grpc

# Each message is a google.protobuf.StringValue of less than 128 bytes.
CODEC = {
    "request_serializer": lambda text: bytes([10, len(text)]) + text.encode(),
    "response_deserializer": lambda data: data[2:].decode(),
}
OPTIONS = {"metadata": [("authorization", "Bearer " + os.environ["API_KEY"])], "timeout": 60}

with grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials()) as channel:
    call = channel.unary_unary("/test.Echo/Call", **CODEC)
    print(call("unary", **OPTIONS))
    print(call("z" * 60, compression=grpc.Compression.Gzip, **OPTIONS))
    try:
        call("fail", **OPTIONS)
    except grpc.RpcError as error:
        print(error.code().name, error.details())

    # Each message is sent only after the answer to the one before, so a buffer in either direction would stall this.
    outbox = queue.SimpleQueue()
    answers = channel.stream_stream("/test.Echo/Stream", **CODEC)(iter(outbox.get, None), **OPTIONS)
    for text in "first", "second":
        outbox.put(text)
        print(next(answers))
    outbox.put(None)
    print(list(answers), answers.code().name)
