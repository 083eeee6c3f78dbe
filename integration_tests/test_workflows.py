from pathlib import Path

import yaml

WORKFLOWS = Path(__file__).parents[1] / ".github/workflows"


def test_no_pull_request_can_start_a_job_on_our_own_runner():
    ours = []
    for path in WORKFLOWS.iterdir():
        workflow = yaml.load(path.read_text(), yaml.BaseLoader)  # Others read `on` as True.
        assert workflow["permissions"] == {"contents": "read"}
        for name, job in workflow["jobs"].items():
            if job.get("runs-on") != "ubuntu-latest":
                ours.append(name)
                assert set(workflow["on"]) <= {"schedule", "workflow_dispatch"}
                assert job["if"].startswith("github.ref == 'refs/heads/main' && ")
    assert ours == ["gpu"]
