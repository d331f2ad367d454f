"""Prints each part of a reply from Anthropic's API as it arrives."""

import anthropic

client = anthropic.Anthropic(max_retries=0)
with client.messages.stream(model="stand-in", max_tokens=16, messages=[{"role": "user", "content": "Count."}]) as stream:
    for text in stream.text_stream:
        print(text, flush=True)
