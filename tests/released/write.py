"""Writes a release's fixtures. Run it once, in a checkout of that release: `PYTHONPATH=. python PATH/write.py FOLDER`.

It uses the release's internal names, and is not kept in step with later commits.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pypdfium2
import torch
import transformers as hf
import yaml
from folders import PLACEHOLDER, replace_paths, set_times
from interface import code_lines, http_lines
from PIL import Image
from triptych.documents.doctags import INSTRUCTION

from benchmarks.jobs import TRIPTYCH, write_config
from benchmarks.pdfs import pdf, prose, text
from benchmarks.server import serving
from tests import tiny
from tests.client import Client, eventually, messages
from tests.jobs import CAPTION, PARSE
from tests.pictures import data_url, saved
from triptych.batches.batches import Batches
from triptych.batches.database import Database
from triptych.batches.files import Files
from triptych.jobs.folder import JobFolder

COLOURS = {"red": "1 0 0", "green": "0 0.5 0", "blue": "0 0 1"}
TAGS = ("<doctag>", "</doctag>", "<text>", "</text>", "<loc_50>", "<loc_450>")
QUESTION = "Which colour?"


def document(*colours):
    lines = text(prose(0, lines=4, words=4), top=180, left=15)
    return pdf([f"{lines} {COLOURS[colour]} rg 0 0 200 110 re f" for colour in colours], (200, 200))


def photo(colour):
    return Image.new("RGB", (32, 32), colour)


def write_model(folder):
    """Trains a tiny Idefics3 to name a colour. Its answers then have wide margins, so they hold in any dtype."""
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer(tags=TAGS)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "max_position_embeddings": 512} | sizes | ids,
        vision_config={"image_size": 32, "patch_size": 8} | sizes,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=None,
    )
    model = hf.AutoModelForImageTextToText.from_config(config)
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=tiny.TEMPLATE)

    def example(image, question, answer):
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=f"{prompt}{answer}<|im_end|>", images=[[image]], return_tensors="pt")
        labels = inputs["input_ids"].clone()
        labels[:, : -len(tokenizer.encode(answer)) - 1] = -100
        return {**inputs, "labels": labels}

    examples = []
    for colour in COLOURS:
        page = pypdfium2.PdfDocument(document(colour))[0].render(2).to_pil()
        doctags = f"<doctag><text><loc_50><loc_50><loc_450><loc_450>{colour}</text></doctag>"
        examples.append(example(page, INSTRUCTION, doctags))
        examples += [example(photo(colour), question, colour) for question in ("Describe this image.", QUESTION)]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(250):
        noisy = [each | {"pixel_values": torch.normal(each["pixel_values"], 0.2)} for each in examples]
        loss = sum(model(**each).loss for each in noisy)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1, loss
    model.bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)


def write_inputs(root):
    files = {f"photos/{colour}.png": saved(photo(colour)) for colour in COLOURS}
    files["photos/cut.png"] = files["photos/red.png"][:50]
    files["photos/red.jpg"] = saved(photo("red"), "JPEG")
    files["list.csv"] = f"path,prompt\nphotos/green.png,{QUESTION}\nphotos/blue.png,{QUESTION}\n".encode()
    files["documents/done.pdf"] = document("green", "red")
    files["documents/half.pdf"] = document("red", "green", "blue")
    files["documents/new.pdf"] = document("blue")
    files["documents/cut.pdf"] = document("red")[:300]
    for name, data in files.items():
        (root / "inputs" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "inputs" / name).write_bytes(data)
    kinds = {"caption": {"files": ["inputs/photos/red.png"], "output_tokens": 16}}
    traffic = {"model": "colours", "kinds": kinds, "hours": {0: {"caption": 1}}, "p95_seconds": 10}
    (root / "traffic.yaml").write_text(yaml.safe_dump(traffic))


def write_job(root, task, arguments, is_kept, lost_files):
    """Runs a job to its end, and then takes away what a kill before its last commit would have lost."""
    output = root / "jobs" / task
    command = [*TRIPTYCH, task, *arguments, "--output", output, "--config", root / "serve_config.yaml"]
    subprocess.run(command, check=True)
    rows = pq.read_table(output / "data").to_pylist()
    settings = json.loads((output / "job.json").read_text())["settings"]
    job = {job.name: job for job in (CAPTION, PARSE)}[task]
    folder = JobFolder(str(output), job, settings, lambda: None)
    parts = list(folder.scan(folder.job_columns.names))
    folder.set_own_columns(pa.schema(folder.stored_own_columns))
    for part, table in parts:
        folder.edit(part, {position for position, row in enumerate(table.to_pylist()) if not is_kept(row)})
    folder.save_summary()
    for name in lost_files:
        (output / name).unlink()
    return rows


def write_home(root, model):
    """Serves two whole batches, and then stores each again as the runner leaves it halfway through."""
    chats = [{"model": "colours", "messages": messages([("user", [photo(each), QUESTION])])} for each in COLOURS]
    parses = [
        {"model": "colours", "document": {"document_url": data_url(data, "application/pdf")}}
        for data in (document("green"), document(*COLOURS))
    ]
    requests = {"/v1/chat/completions": [*chats, {"model": "colours"}], "/v1/ocr": parses}
    finished = []
    with serving({"models": {"colours": model}}, env={"TRIPTYCH_HOME": str(root / "home")}) as server:
        graph = Client(server)
        client = graph.openai
        for endpoint, bodies in requests.items():
            lines = [{"custom_id": f"line-{n}", "url": endpoint, "body": body} for n, body in enumerate(bodies, 1)]
            file = client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
            name = client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h").id
            eventually(lambda name=name: client.batches.retrieve(name).status == "completed", 300)
            batch = client.batches.retrieve(name)
            results = [json.loads(line) for line in client.files.content(batch.output_file_id).iter_lines()]
            finished.append((batch, [result["response"]["body"] for result in results]))
        replies = {route: graph.http.get(route).json() for route in ("/v1/files", "/v1/batches")}
        replies["deployments"] = sorted(graph.http.get("/v1/graph").json()["stages"])
        openapi = graph.http.get("/openapi.json").json()
        profile = ["profile", root / "traffic.yaml", "--accelerator", "H100", "--output", root / "profile.json"]
        subprocess.run([*TRIPTYCH, *profile, "--url", server.url, "--burst", "4"], check=True)
    database = Database(root / "home")
    batches = Batches(database, Files(database, 2**30))
    replies["resumed"] = {}
    for batch, bodies in finished:
        again = batches.create(batch.input_file_id, batch.endpoint, 24, {"state": "half done"})
        batches.validate(again, 2**20)
        batches.add_result(again, 1, "line-1", 200, bodies[0])
        if batch.endpoint == "/v1/ocr":
            batches.add_page(again, 2, bodies[1]["pages"][0])
        replies["resumed"][again["id"]] = batch.id
    return replies, openapi


def main(target):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        write_model(root / "model")
        write_inputs(root)
        set_times(root)
        model = {"source": str(root / "model")}
        write_config(root / "serve_config.yaml", colours=model)
        expected, openapi = write_home(root, model)
        expected["caption"] = write_job(
            root,
            "caption",
            [root / "inputs/photos", root / "inputs/list.csv"],
            lambda row: not row["source"].endswith(("blue.png", "red.png")),
            [],
        )
        expected["parse"] = write_job(
            root,
            "parse",
            [root / "inputs/documents"],
            lambda row: (row["name"], row["page"]) not in [("half.pdf", 0), ("half.pdf", 2), ("new.pdf", 0)],
            ["markdown/half.md", "markdown/new.md"],
        )
        (root / "expected.json").write_text(json.dumps(expected, indent=1).replace(str(root), PLACEHOLDER) + "\n")
        (root / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(code_lines() | http_lines(openapi))))
        replace_paths(root, str(root), PLACEHOLDER)
        shutil.copytree(root, target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
