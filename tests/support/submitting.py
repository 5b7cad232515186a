"""A user's terminal, from which jobs are submitted and looked at."""

import subprocess
import sys
import textwrap

from support import MESH, WAIT, eventually

AWKWARD = ['it\'s "$(touch pwned)"; `touch pwned` %j #', "", "--job", "a\nb é $(HOSTNAME)"]

TRAINER = """\
import json, os, sys, threading
from mesh_client import Actor, endpoint, this_host, this_proc
from mesh_client.job import hosts_from_config

sys.finished = threading.Event()

class Trainer(Actor):
    @endpoint
    def where(self, variable):
        import helper
        return helper.WORD, os.getenv(variable)

class Switch(Actor):
    @endpoint
    def finish(self):
        sys.finished.set()

print("arguments", json.dumps(sys.argv[2:]))
hosts = hosts_from_config(sys.argv[1]) if sys.argv[1] else this_host()
hosts.spawn_procs().spawn("trainers", Trainer)
this_proc().spawn("switch", Switch)
sys.finished.wait()
print("the last line", file=sys.stderr)
sys.exit(7)
"""
"""Its arguments are a table's name, and any others. It ends when a guest calls `switch.finish`."""

GUEST = """\
import json, sys, mesh_client
job = mesh_client.connect(sys.argv[1])
print(json.dumps(job.actors("trainers", timeout=None).where.call(sys.argv[2]).get().values()))
try:
    job.actors("switch", timeout=None).finish.call_one().get()
except mesh_client.SupervisionError:  # The job's end may overtake the reply.
    pass
"""


class Terminal:
    """Runs commands in a project's directory, after the words of `prefix`."""

    def __init__(self, project, env, prefix=()):
        self.project = project
        self.env = env
        self._prefix = prefix
        project.mkdir(exist_ok=True)
        self.write({"train.py": TRAINER, "helper.py": "WORD = 'synced'"})

    def write(self, files):
        for name, text in files.items():
            (self.project / name).write_text(textwrap.dedent(text))

    def run(self, *command, status=0, typed=""):
        """Return the stdout of a command, or its stderr if it is meant to fail."""
        done = subprocess.run(
            [*self._prefix, *command],
            cwd=self.project,
            env=self.env,
            input=typed,
            capture_output=True,
            text=True,
            timeout=2 * WAIT,
            start_new_session=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    def mesh(self, *words, **options):
        return self.run(*MESH, *words, **options)

    def submit(self, *words):
        """Submit from a shell that is then hung up on, with all else in its process group."""
        shell = "sh", "-c", '"$@" >job-id && kill -HUP 0', "sh"
        self.run("env", "--default-signal=HUP", *shell, *MESH, "submit", *words, status=-1)
        [job] = (self.project / "job-id").read_text().splitlines()
        return job

    def join(self, job, variable):
        return self.run(sys.executable, "-c", GUEST, job, variable)

    def expect(self, job, text):
        return eventually(lambda: text in (output := self.mesh("logs", "--job", job)) and output)
