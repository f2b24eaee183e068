"""Print a PDF's, a TIFF's or an image's Markdown, a page at a time."""

import argparse
import base64
import json
import os
import sys
from pathlib import Path

import httpx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("document", type=Path)
parser.add_argument("--pages", help="such as 0,2-4")
parser.add_argument("--url", default="http://127.0.0.1:8000")
args = parser.parse_args()

source = {"document_url": f"data:;base64,{base64.b64encode(args.document.read_bytes()).decode()}"}
body = {"model": "parse", "document": source, "pages": args.pages, "stream": True}
headers = {"Authorization": f"Bearer {os.environ.get('TRIPTYCH_API_KEY') or 'unused'}"}
with httpx.stream("POST", f"{args.url}/v1/ocr", json=body, headers=headers, timeout=None) as response:
    for line in response.iter_lines():
        reply = json.loads(line.removeprefix("data: ")) if "{" in line else {}
        if "error" in reply:
            sys.exit(reply["error"]["message"])
        for page in reply.get("pages", []):
            print(page["markdown"], end="\n\n", flush=True)
            if page["status"] != "ok":
                print(f"Page {page['index']}: {page['error'] or page['status']}", file=sys.stderr)
