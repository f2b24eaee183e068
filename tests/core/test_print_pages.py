"""`triptych parse` without an output folder."""

import subprocess
import sys

from typer.testing import CliRunner

from benchmarks.jobs import write_config
from benchmarks.pdfs import pdf, text
from graphs.cli import cli
from tests.core.test_nemotron import PAGES
from tests.documents import locked
from tests.pictures import saved

TEXT = pdf([text(["First page."]), "", text(["Last page."])])


def test_a_text_pdf_is_printed_without_ray_or_torch(tmp_path):
    (tmp_path / "a.pdf").write_bytes(TEXT)
    script = "import sys; from graphs.cli import cli; cli(standalone_mode=False)"
    script += "; assert not {'ray', 'torch'} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, "parse", tmp_path / "a.pdf"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "First page.\n\nLast page.\n", "")


def test_a_bad_file_is_named_and_the_others_are_printed(tmp_path):
    (tmp_path / "a.pdf").write_bytes(TEXT)
    (tmp_path / "locked.pdf").write_bytes(locked(TEXT, "x"))
    result = CliRunner().invoke(cli, ["parse", *(str(tmp_path / name) for name in ("locked.pdf", "no.pdf", "a.pdf"))])
    assert (result.exit_code, result.stdout) == (1, "First page.\n\nLast page.\n")
    assert "locked.pdf: the PDF is locked" in result.stderr and "no.pdf: there is no such file" in result.stderr
    assert "is a folder. Give --output" in CliRunner().invoke(cli, ["parse", str(tmp_path)]).stderr


def test_the_model_is_loaded_for_a_scan_unless_the_mode_is_text(nemotron, tmp_path):
    (tmp_path / "scan.png").write_bytes(saved(PAGES[0]))
    config = write_config(
        tmp_path / "config.yaml", only={"source": str(nemotron), "dtype": "float32", "engine": "native"}
    )
    command = ["parse", str(tmp_path / "scan.png"), "--config", str(config), "--max-tokens", "60"]
    result = CliRunner().invoke(cli, command)
    assert (result.exit_code, bool(result.stdout.strip()), "Loading" in result.stderr) == (0, True, True)
    result = CliRunner().invoke(cli, [*command, "--mode", "text"])
    assert (result.stdout, result.stderr) == ("", f"{tmp_path / 'scan.png'}, page 0: incomplete\n")
