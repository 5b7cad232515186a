"""`mesh dashboard`, in Chromium, against real jobs."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.parse

import psutil
import pytest
from playwright.sync_api import expect

from mesh_client.dashboard.page import build_page
from support import MESH, WAIT, eventually
from support.browser import as_new, chromium_tab
from support.scripts import Script

HOSTILE = "</script><!--<img src=x onerror=\"document.title='taken'\"><b>&amp;$nonce"

# Rank 1 is killed and replaced. Then rank 2 waits in a call, until the pipe `go` is opened.
TRAINING = f"""
import os, signal, sys, time
from mesh_client import Actor, Restart, SupervisionError, current_rank, endpoint
from mesh_client import this_host, this_proc

HOSTILE = {HOSTILE!r}

def wait_for_data():
    os.open("go", os.O_RDONLY)

class Helper(Actor):
    pass

class Trainer(Actor):
    @endpoint
    def step(self, number):
        print(f"step {{number}} of rank {{current_rank().rank}}", flush=True)
        time.sleep(0.2 if current_rank().rank == 3 else 0)

    @endpoint
    def hire(self):
        self.helper = this_proc().spawn("helper", Helper)
        self.helper.initialized.get()

    @endpoint
    def shout(self):
        print(f"\\x1b[31mred\\x1b[0m \\x1b]0;title\\x07 {{HOSTILE}}", flush=True)
        raise ValueError(HOSTILE)

    @endpoint
    def die(self):
        print("last words", HOSTILE, file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    @endpoint
    def load(self):
        wait_for_data()
        print("loaded at last", flush=True)

os.mkfifo("go")
restart = Restart(max_restarts=1)
procs = this_host().spawn_procs({{"gpus": 4}}, name="procs" + HOSTILE, restart=restart)
trainers = procs.spawn("trainers" + HOSTILE, Trainer)
for number in range(3):
    trainers.step.call(number).get()
trainers.slice(gpus=0).hire.call_one().get()
assert trainers.slice(gpus=0).shout.call_one().exception()
assert isinstance(trainers.slice(gpus=1).die.call_one().exception(), SupervisionError)
loading = trainers.slice(gpus=2).load.call_one()
print("ready", flush=True)
loading.get()
input()
procs.stop().get()
raise RuntimeError(HOSTILE)
"""

SIMULATION = """
from mesh_client import AllocSpec, ProcMesh, SimAllocator

sim = SimAllocator()
alloc = sim.allocate(AllocSpec(hosts=64, gpus=8))
procs = ProcMesh.from_alloc(alloc, on_failure=lambda failure: True)
procs.initialized.get()
sim.lose_host(32)
print("lost", flush=True)
input()
"""

HAS_FAILURE_MARK = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Uint32Array(data.buffer).includes(0xff352acf);  // The color --failed, as ABGR.
}"""


class Machine:
    """A user with a history of their own, who runs scripts and dashboards."""

    def __init__(self, directory):
        self.directory = directory
        self._sockets = tempfile.mkdtemp(prefix="mesh-test-", dir="/tmp")  # It must be short.
        self.env = os.environ | {
            "XDG_STATE_HOME": str(directory),
            "MESH_RUNTIME_DIR": self._sockets,
        }
        self._started = []

    def start(self, *command):
        directory = self.directory / f"command{len(self._started)}"
        directory.mkdir()
        self._started.append(Script(command, directory, self.env))
        return self._started[-1]

    def python(self, source):
        (self.directory / "train.py").write_text(source)
        return self.start(sys.executable, str(self.directory / "train.py"))

    def dashboard(self, *options):
        """Start a server, and return it with its URL as `url`."""
        server = self.start(*MESH, "dashboard", *options)
        server.expect("Ctrl-C")
        server.url = re.search(r"http://\S+", server.stdout)[0]
        return server

    def command(self, *options):
        command = [*MESH, "dashboard", *map(str, options)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=WAIT)

    def export(self):
        path = self.directory / "run.html"
        done = self.command("--last", "--export", path)
        assert (done.returncode, done.stderr) == (0, "")
        return path.as_uri()

    def close(self):
        for script in self._started:
            script.process.kill()
            script.process.wait()
            script.process.stdin.close()
            print(script.stderr[-3000:])
        shutil.rmtree(self._sockets, ignore_errors=True)


@pytest.fixture(scope="module")
def tab():
    with chromium_tab() as tab:
        yield tab


@pytest.fixture
def page(tab):
    with as_new(tab) as page:
        yield page


@pytest.fixture
def machine(tmp_path):
    with contextlib.closing(Machine(tmp_path)) as machine:
        yield machine


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A machine on which the training job runs, with a dashboard's `url` and an `exported` file."""
    with contextlib.closing(Machine(tmp_path_factory.mktemp("live"))) as machine:
        machine.script = machine.python(TRAINING)
        machine.server = machine.dashboard()
        machine.url = machine.server.url
        machine.script.expect("ready")
        machine.job = eventually(lambda: ask(machine.url, "jobs")["chosen"])
        eventually(lambda: has_been_recorded(machine))
        machine.exported = machine.export()
        yield machine


def has_been_recorded(live):
    """Whether the history has all that the training job does before it waits."""
    time.sleep(0.1)  # To ask without a pause would take a core from the job.
    meshes = ask(live.url, "overview", job=live.job)["meshes"]
    if not meshes or meshes[0]["ranks"]["state"] != ["idle", "idle", "running", "idle"]:
        return False
    ranks, rank = (
        meshes[0]["ranks"],
        ask(live.url, "rank", job=live.job, mesh=meshes[0]["id"], rank=2),
    )
    return (
        ranks["restarts"][1]
        and None not in ranks["cpu"]
        and "wait_for_data" in json.dumps(rank["stacks"])
        and len(ask(live.url, "output", job=live.job, limit=100)["lines"]) == 14
    )


@pytest.fixture(params=["served", "exported"])
def shown(request, live, page):
    """The training job's page."""
    page.goto(live.url if request.param == "served" else live.exported)
    return page


def fetch(url, path, headers=(), method="GET"):
    """Return the status, headers and text of the answer to a request."""
    with contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)) as link:
        link.request(method, path, headers=dict(headers))
        response = link.getresponse()
        return response.status, response.headers, response.read().decode()


def token_of(url):
    return url.rpartition("=")[2]


def ask(url, question, **parameters):
    query = urllib.parse.urlencode({**parameters, "token": token_of(url)})
    status, _, text = fetch(url, f"/api/{question}?{query}")
    assert status == 200, text
    return json.loads(text)


def page_with_more_hosts(url, times):
    """Return a job's page with its mesh's hosts repeated, which is far quicker than to run them."""
    job = ask(url, "jobs")["chosen"]
    overview = ask(url, "overview", job=job)
    [mesh] = overview["meshes"]
    mesh["hosts"] *= times
    mesh["ranks"] = {name: values * times for name, values in mesh["ranks"].items()}
    mesh["ranks"]["host"] = [host for host in range(len(mesh["hosts"])) for _ in range(8)]
    timelines = {"all": ask(url, "timeline", job=job, span="all")}
    output = ask(url, "output", job=job, limit=1)
    return build_page({"overview": overview, "timelines": timelines, "output": output}).html


def cell(page, rank):
    return page.locator(f'.cell[value="{rank}"]')


def test_the_server_listens_on_loopback_only(live):
    sockets = psutil.Process(live.server.process.pid).net_connections("inet")
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize("path", ["/", "/api/jobs", "/api/overview", "/other"])
@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=%ff", "?token={0}x"])
def test_nothing_is_served_without_the_token(live, path, query):
    status, _, text = fetch(live.url, path + query.format(token_of(live.url)))
    assert (status, text) == (403, "The token is wrong. Open the URL that mesh dashboard printed.")


@pytest.mark.parametrize("path", ["/", "/api/jobs"])
def test_only_this_machine_s_names_are_accepted_as_host(live, path):
    def status_as(host):
        return fetch(live.url, f"{path}?token={token_of(live.url)}", {"Host": host})[0]

    assert {status_as(host) for host in ("localhost:9000", "127.0.0.1", "[::1]:80")} == {200}
    others = "example.test", "localhost.example.test", "127.0.0.1.example.test:80"
    assert set(map(status_as, others)) == {403}


def test_the_server_only_reads(live):
    for method in ("POST", "PUT", "DELETE"):
        assert fetch(live.url, f"/api/jobs?token={token_of(live.url)}", method=method)[0] == 405


@pytest.mark.parametrize(
    ("question", "status", "reason"),
    [
        ("overview?job=../../x", 404, "'../../x' is not the id of a job"),
        ("rank?job={0}&mesh=1&rank=9", 404, "the job has no rank 9 in mesh 1"),
        ("rank?job={0}&mesh=<b>&rank=0", 400, "mesh must be a number, not '<b>'"),
        ("timeline?job={0}&span=year", 400, "the span 'year' is none of all, hour, minutes"),
        ("output?job={0}&limit=1&ranks=7-4", 400, "'7-4' is not a rank like 3 or a range like 4-7"),
    ],
)
def test_a_bad_question_is_refused_in_plain_text(live, question, status, reason):
    answer = fetch(live.url, f"/api/{question.format(live.job)}&token={token_of(live.url)}")
    assert (answer[0], answer[2]) == (status, reason)
    assert answer[1]["Content-Type"].startswith("text/plain")


def test_a_failure_and_its_restart_are_shown_findings_first(shown):
    finding = shown.locator("main > section").first.locator(".finding").first
    expect(finding).to_contain_text(re.compile("rank 1 .*SIGKILL"))
    expect(shown.locator(".legend")).to_contain_text("1 restarted")
    expect(shown.locator("#events .badge")).to_contain_text(["restarting", "failed"])
    finding.get_by_role("button", name="Open rank 1").click()
    expect(shown.locator("#rank-details")).to_contain_text("was killed by SIGKILL")
    expect(shown.locator("#rank-output")).to_contain_text("last words")


def test_a_click_on_a_rank_gives_its_calls_stack_and_output(shown):
    cell(shown, 2).click()
    expect(shown.locator("#rank-details .call")).to_contain_text(["load() for"])
    expect(shown.locator("#stacks li strong")).to_have_text(["load", "wait_for_data"])
    expect(shown.locator("#stacks li code").first).to_have_text("wait_for_data()")
    lines = [f"step {number} of rank 2" for number in range(3)]
    expect(shown.locator("#rank-output .text")).to_have_text(lines)


def test_a_running_job_gives_a_stack_on_request(live, page):
    page.goto(live.url)
    cell(page, 2).click()
    expect(page.locator("#rank-details")).to_contain_text("load()")  # It moves the button down.

    def has_answered():  # On a busy machine, a proc may be too late.
        page.get_by_role("button", name="Take it").click()
        expect(page.get_by_role("button", name="Take it again")).to_be_visible()
        return "running at" in page.locator("#stacks").text_content()

    eventually(has_answered)
    expect(page.locator("#stacks li strong")).to_have_text(["load", "wait_for_data"])


def test_ranks_are_colored_by_what_is_chosen(shown):
    shown.get_by_role("button", name="Step time").click()
    expect(shown.locator(".legend code")).to_contain_text(".step")
    expect(cell(shown, 3)).to_have_attribute("data-value", re.compile(r"^(\d{3,} ms|[\d.]+ s)$"))
    shown.get_by_role("button", name="Memory").click()
    expect(cell(shown, 0)).to_have_attribute("data-value", re.compile(r"^[\d.]+ MiB$"))
    expect(shown.locator('.cell[data-level="7"]').first).to_be_visible()


def test_calls_are_counted_failures_are_marked_and_owners_nest(shown):
    row = shown.locator("#endpoints tr", has_text=".shout")
    expect(row.locator("td").nth(0)).to_have_text("1")
    expect(row.locator("td.bad")).to_have_text("1")
    eventually(lambda: shown.locator("#rate-chart canvas").evaluate(HAS_FAILURE_MARK))
    trainers = shown.locator("#owners > ul > li", has_text="trainers")
    expect(trainers.locator("li strong")).to_have_text("helper")


def test_the_view_is_kept_in_the_url_and_output_is_filtered(shown):
    shown.get_by_label("Search the output").fill("STEP 1")
    shown.get_by_label("Ranks", exact=True).fill("0, 2-3")
    shown.get_by_role("button", name="CPU").click()
    cell(shown, 3).click()
    shown.reload()
    expect(shown.locator("#output mark")).to_have_text(["step 1"] * 3)
    lines = shown.locator("#output .text").all_text_contents()
    assert sorted(lines) == [f"step 1 of rank {rank}" for rank in (0, 2, 3)]
    expect(shown.get_by_role("button", name="CPU")).to_have_attribute("aria-pressed", "true")
    expect(shown.locator("#rank-title")).to_contain_text("Rank 3")
    shown.go_back()
    expect(shown.locator("#rank")).to_be_hidden()
    shown.get_by_label("Ranks", exact=True).fill("3-2")
    expect(shown.get_by_label("Ranks", exact=True)).to_have_attribute("aria-invalid", "true")
    expect(shown.locator("#output .text")).to_have_count(4)


def test_names_and_output_stay_text(shown):
    cell(shown, 0).click()
    for part in ("#findings", ".mesh h3", "#endpoints", "#output", "#events", "#owners", "#rank"):
        expect(shown.locator(part)).to_contain_text(HOSTILE)
    expect(shown.locator("#rank-output .text").last).to_have_text(f"red ␛]0;title␇ {HOSTILE}")
    shown.get_by_label("Search the output").fill(HOSTILE)
    expect(shown.locator("#output mark")).to_have_text([HOSTILE] * 2)
    assert shown.locator("img, b").count() == 0
    assert shown.title() == "train.py · running · actormesh"


def test_the_policy_forbids_markup_and_nothing_is_fetched_from_elsewhere(live, shown):
    expect(shown.locator("#output .text")).to_have_count(14)
    own = live.url.partition("?")[0] if shown.url.startswith("http") else live.exported
    assert [url for url in shown.requests if not url.startswith((own, "data:"))] == []
    policy = shown.locator("meta[http-equiv]").get_attribute("content")
    assert re.match(r"default-src 'none'; script-src 'nonce-[\w-]+'; ", policy)
    assert shown.errors == []
    attempt = "try { document.body.innerHTML = '<b></b>' } catch (error) { error.name }"
    assert shown.evaluate(attempt) == "TypeError"
    eventually(lambda: shown.title() and shown.errors).clear()


def test_it_works_by_keyboard_in_a_narrow_dark_window(live, page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    page.goto(live.url)
    page.get_by_role("button", name="Step time").focus()
    for key, rank in [("Tab", 0), ("ArrowDown", 3), ("ArrowLeft", 2)]:
        page.keyboard.press(key)
        expect(cell(page, rank)).to_be_focused()
    expect(cell(page, 2)).to_have_accessible_name(re.compile("Rank 2 · "))
    page.keyboard.press("Enter")
    expect(page.locator("#rank")).to_be_focused()
    page.keyboard.press("Escape")
    expect(cell(page, 2)).to_be_focused()
    page.keyboard.press("/")
    expect(page.get_by_label("Search the output")).to_be_focused()
    expect(page.locator("html")).to_have_js_property("scrollWidth", 320)
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    page.get_by_label("Switch between light and dark").press("Enter")
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


# It ends the job that the tests above share.
def test_the_page_follows_a_job_to_its_end(live, page):
    page.goto(live.url)
    expect(page.locator("#job-state")).to_have_text("running")
    expect(page.locator("#output .text")).to_have_count(14)
    page.set_viewport_size({"width": 400, "height": 900})  # Lines wrap, and their box overflows.
    cell(page, 2).focus()
    (live.script.directory / "go").write_text("")
    live.script.enter()
    expect(page.locator("#output")).to_contain_text("loaded at last")
    expect(page.locator("#job-state")).to_have_text("failed")
    expect(page.locator("#findings")).to_contain_text("RuntimeError")
    expect(cell(page, 2)).to_have_attribute("data-state", "stopped")
    expect(cell(page, 2)).to_be_focused()
    expect(page.locator("#endpoints tr", has_text=".load").locator("td").first).to_have_text("1")


def test_empty_then_a_simulated_job_then_disconnected(machine, page):
    server = machine.dashboard()
    page.goto(server.url)
    expect(page.locator("#notice")).to_contain_text("No jobs yet")
    simulation = machine.python(SIMULATION)
    simulation.expect("lost")
    expect(page.locator(".legend")).to_contain_text("8 failed")
    simulation.process.kill()
    expect(page.locator("#job-state")).to_have_text("killed")
    expect(page.locator(".cell")).to_have_count(512)
    page.get_by_label("Go to rank").fill("259")
    page.keyboard.press("Enter")
    expect(page.locator("#rank-details")).to_contain_text(re.compile("failed.*hosts=32, gpus=3"))
    large = machine.directory / "large.html"
    large.write_text(page_with_more_hosts(server.url, times=16), encoding="utf-8")

    page.evaluate("location.hash = 'job=gone'")
    expect(page.locator("#notice")).to_contain_text("no job gone has a history")
    page.go_back()
    expect(cell(page, 259)).to_be_visible()

    server.process.send_signal(signal.SIGINT)
    assert (server.wait(), server.stderr) == (130, "")
    expect(page.get_by_role("alert")).to_contain_text("Disconnected")
    expect(cell(page, 259)).to_be_visible()

    page.goto(large.as_uri())
    expect(page.locator(".cell")).to_have_count(8192)
    expect(page.locator(".legend")).to_contain_text("128 failed")
    assert page.locator(".grid").bounding_box()["height"] < 700
    cell(page, 0).press("End")
    expect(cell(page, 8191)).to_be_focused()
    expect(cell(page, 8191)).to_be_in_viewport()


def test_the_command_says_why_it_cannot_go_on(machine, live):
    port = urllib.parse.urlsplit(live.url).port
    done = machine.command("--port", port)
    assert done.stderr == f"mesh: cannot listen on port {port}: Address already in use\n"
    done = machine.command("--export", machine.directory / "run.html")
    assert done.returncode == 1 and "no job has a history" in done.stderr
    assert not (machine.directory / "run.html").exists()
