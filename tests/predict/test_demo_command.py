import re
import socket

from tiny_classifier import invoke, refusal

from acclimate.methods import DEFAULT_METHOD


def test_demo_lowers_the_error_without_a_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", None)
    result = invoke("demo")
    assert result.exit_code == 0, result.output
    source, adapted = (
        [
            float(error)
            for error in re.search(rf"^\s*{name} +([\d. ]+)$", result.stdout, re.MULTILINE)[1].split()
        ]
        for name in ("source", DEFAULT_METHOD)
    )
    assert source[0] < 6 and adapted[-1] < source[-1] / 2
    assert [path.name for path in tmp_path.iterdir()] == ["acclimate-demo.html"]
    assert f"{adapted[-1]:.1f}" in (tmp_path / "acclimate-demo.html").read_text(encoding="utf-8")


def test_demo_refuses_a_report_that_is_not_a_page(tmp_path):
    assert ".html" in refusal(invoke("demo", "-o", tmp_path / "report.pdf"))
