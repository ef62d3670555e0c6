"""`nextitem demo`, followed as its output says."""

import json
import socket
import subprocess
import sys
from itertools import takewhile

from commands import ENV, create_client, run_command, start_process
from harness import find_free_port

from nextitem.simulator import describe_item

DEMO = (sys.executable, "-m", "nextitem", "demo")


def test_demo_serves_its_printed_requests_and_ignores_the_environment(tmp_path):
    real_settings = {
        "NEXTITEM_HOME": str(tmp_path / "real"),
        "NEXTITEM_REDIS_URL": f"unix://{tmp_path}/real.sock",
        "NEXTITEM_API_KEY": "real",
    }
    port = find_free_port()
    command = (*DEMO, "--port", port, "--events", 1_500, "--steps", 30)
    with start_process(
        *command, cwd=tmp_path, env=ENV | real_settings, stdout=subprocess.PIPE
    ) as demo:
        instructions = list(takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
        curl_commands = [line for line in instructions if line.lstrip().startswith("curl")]
        env = ENV | {"no_proxy": "127.0.0.1"}
        returning_user, posted, visitor, similar, together, shelf = (
            json.loads(run_command("sh", "-c", curl, env=env).stdout) for curl in curl_commands
        )
        with create_client(port) as http:
            assert f"http://127.0.0.1:{port}/\n" in "".join(instructions)
            assert "text/html" in http.get("/").headers["content-type"]
            [experiment] = http.get("/experiments").json()["experiments"]
            days = http.get("/reports?from=2000-01-01&group_by=day").json()["rows"]
            shelves = [shelf["name"] for shelf in http.get("/shelves").json()["shelves"]]
            shelf_lists = [http.get(f"/recommend/user-7?shelf={name}") for name in shelves]

    assert demo.returncode == 0
    assert experiment["description"].startswith("Simulated.")
    assert (experiment["status"], experiment["arms"][1]["verdict"]) == ("stopped", "gain")
    assert not experiment["sample_ratio_mismatch"]
    assert sum(day["revenue"] > 0 for day in days) == 61
    assert all(response.json()["items"] for response in shelf_lists)
    assert posted == {"accepted": 1, "duplicates": 0}
    for response in returning_user, visitor, similar, together, shelf:
        assert response["source"] == "model"
        assert [item["title"].endswith("(simulated)") for item in response["items"]] == [True] * 3
    suggested = int(visitor["items"][0]["item_id"].removeprefix("sim-"))
    assert describe_item(suggested)[1] == "Camping"
    assert all(float(item["attributes"]["price"]) < 50 for item in together["items"])
    assert shelf["items"][0]["title"] == "Alder Lantern (simulated)"
    assert [path.name for path in tmp_path.iterdir()] == ["nextitem-demo"]


def test_demo_reports_a_busy_port_before_writing_files(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = run_command(*DEMO, "--port", busy.getsockname()[1], cwd=tmp_path, status=1)
    assert "--port" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_demo_exits_130_on_sigterm_and_removes_temporary_files(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = ENV | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
    merged_output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with start_process(*DEMO, "--port", 0, cwd=tmp_path, env=env, **merged_output) as demo:
        next(line for line in demo.stdout if line.startswith(("Read ", "Ctrl-C")))
        demo.terminate()
        assert demo.stdout.read().endswith("\nInterrupted.\n")
        assert demo.wait() == 130
    assert [path for path in scratch.iterdir() if not path.name.startswith("torch")] == []
