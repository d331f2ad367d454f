"""Prints each part of a reply from OpenAI's API as it arrives."""

import openai

client = openai.OpenAI(max_retries=0)
for chunk in client.chat.completions.create(model="stand-in", stream=True, messages=[{"role": "user", "content": "Count."}]):
    print(chunk.choices[0].delta.content, flush=True)
