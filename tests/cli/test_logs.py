import json
import logging

from ebbtide_adapters.cli.logs import logging_to_stderr

LOG = logging.getLogger("ebbtide.execution")


def test_a_json_record_is_one_line_with_its_command_and_node(capsys):
    with logging_to_stderr("json", "info"):
        LOG.info("evicting %s", 'a"\nb', extra={"command": "c7", "node": "n1"})
    entry = json.loads(capsys.readouterr().err)
    assert entry.pop("time").endswith("Z")
    assert entry == {"level": "info", "logger": LOG.name, "message": 'evicting a"\nb', "command": "c7", "node": "n1"}


def test_a_text_record_cannot_forge_another_and_has_no_traceback(capsys):
    with logging_to_stderr("text", "info"):
        LOG.error("failed on %s", "a\nb", exc_info=ValueError("why"), extra={"command": "c7"})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(r"failed on a\nb: ValueError: why command=c7")


def test_the_debug_level_is_ours_alone(capsys):
    with logging_to_stderr("json", "debug"):
        LOG.debug("ours")
        logging.getLogger("botocore").debug("a signed request")
    assert [json.loads(line)["message"] for line in capsys.readouterr().err.splitlines()] == ["ours"]
