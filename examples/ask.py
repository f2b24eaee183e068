"""Ask a running server about a picture, and print the answer as it comes.

.venv/bin/python examples/ask.py photo.jpg "What is happening here?"
"""

import argparse
import base64
import os
from pathlib import Path

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", type=Path)
parser.add_argument("question", nargs="?", default="Describe this image in one sentence.")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--model", default="vision")
args = parser.parse_args()

# The server reads an image by its content, so the declared type does not matter.
image = f"data:image/jpeg;base64,{base64.b64encode(args.image.read_bytes()).decode()}"
content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": args.question}]

client = OpenAI(base_url=f"{args.url}/v1", api_key=os.environ.get("TRIPTYCH_API_KEY") or "unused")
messages = [{"role": "user", "content": content}]
for chunk in client.chat.completions.create(model=args.model, messages=messages, max_tokens=256, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
