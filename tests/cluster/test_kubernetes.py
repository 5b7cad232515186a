"""`KubernetesJob` against a real API server. `Kubelet` starts the pods' commands."""

import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mesh_client.job.base import job_load
from mesh_client.job.kubernetes import KubernetesJob
from mesh_client.job.kubernetes_api import Location, Namespace
from support import WAIT, eventually
from support.kube_cluster import Cluster, Gateway, end, free_port, own_address, require_programs
from support.submitting import Terminal

AWKWARD = "$(HOSTNAME) $$ $HOME 'a' \"b\"\nkind: é"


@pytest.fixture(autouse=True)
def _no_other_cluster(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require_programs()
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def kubelet(cluster):
    with contextlib.closing(cluster.new_namespace()) as kubelet:
        yield kubelet


@pytest.fixture
def options(cluster, kubelet):
    return {
        "image": "trainer:1",
        "kubeconfig": str(cluster.kubeconfig),
        "namespace": kubelet.namespace,
    }


def failure_of(job, meanwhile):
    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(meanwhile)
        with pytest.raises(RuntimeError) as raised:
            job.state()
        acting.result(WAIT)
    return str(raised.value)


@pytest.mark.timeout(6 * WAIT)  # As the first test, it also waits for the API server.
def test_a_script_waits_for_its_pods_and_its_next_run_reuses_them(kubelet, options, run, tmp_path):
    options |= {"python": sys.executable, "port": free_port(), "env": {"TEXT": AWKWARD}}
    source = """
        import json
        from mesh_client.job.kubernetes import KubernetesJob

        job = KubernetesJob({"Trainers_": 2, "judges": 1}, **json.loads(sys.argv[1]))
        state = job.state(sys.argv[2])
        for hosts in state.Trainers_, state.judges:
            runners = hosts.spawn_procs({"gpus": 1}).spawn("runners", Runner)
            seen = runners.run.call(lambda: [os.getenv("HOSTNAME"), os.getenv("TEXT")]).get()
            say(json.dumps(list(seen.values())))
            assert set(runners.run.call(len, bytes(1 << 24)).get().values()) == {1 << 24}
        if sys.argv[3:]:
            job.kill()
    """
    arguments = json.dumps(options), tmp_path / "job.json"
    try:
        first = run(source, *arguments)
        pods = kubelet.wait_for_pods(3)
        names = [pod["metadata"]["name"] for pod in pods]
        full = {"reason": "Unschedulable", "message": "0/4 nodes are available"}
        kubelet.report(pods[1], conditions=[{"type": "PodScheduled", "status": "False", **full}])
        news = f"0 of 3 pods are ready; waiting for {names[1]}: Unschedulable: 0/4 nodes are"
        eventually(lambda: news in first.stderr)
        kubelet.run(*reversed(pods))
        assert first.wait() == 0
        seen = [[name, AWKWARD] for name in names]
        assert list(map(json.loads, first.stdout.splitlines())) == [seen[:2], seen[2:]]
        assert run(source, *arguments).succeed() == first.stdout.splitlines()

        end(kubelet.processes[names[1]])  # As on a dead node, whose pod still looks ready.
        third = run(source, *arguments, "kill")
        seen[1][0] += "-1"
        [new] = eventually(lambda: kubelet.list(f"pods?fieldSelector=metadata.name={seen[1][0]}"))
        assert new["metadata"]["ownerReferences"] == pods[1]["metadata"]["ownerReferences"]
        assert len(kubelet.list("pods")) == 3
        kubelet.run(new)
        assert third.wait() == 0, third.stderr
        assert list(map(json.loads, third.stdout.splitlines())) == [seen[:2], seen[2:]]
        assert kubelet.everything() == []
    finally:
        kubelet.close()


def test_ranks_move_to_a_spare_pod_and_a_new_pod_is_the_next_spare(kubelet, options, run):
    options |= {"python": sys.executable, "port": free_port(), "spares": 1, "lease": 3600}
    source = """
        import json
        from mesh_client.job.kubernetes import KubernetesJob

        job = KubernetesJob({"trainers": 1}, **json.loads(sys.argv[1]))
        hosts = job.state(None).trainers
        procs = hosts.spawn_procs(on_failure=lambda failure: True)
        runner, events = procs.spawn("runner", Runner), procs.monitor().get()
        for _ in range(2):
            say(runner.run.call_one(os.getenv, "HOSTNAME").get())
            any(event.kind == "failed" for event in events)
            while procs.respawn().exception():
                pass
        say(runner.run.call_one(os.getenv, "HOSTNAME").get())
    """
    try:
        script = run(source, json.dumps(options))
        pods = kubelet.wait_for_pods(2)
        first, spare = (pod["metadata"]["name"] for pod in pods)
        kubelet.run(*pods)
        script.expect(f"{first}\n")
        kubelet.processes[first].kill()
        script.expect(f"{spare}\n")
        [new] = eventually(lambda: kubelet.list(f"pods?fieldSelector=metadata.name={first}-1"))
        kubelet.run(new)
        kubelet.processes[spare].kill()
        script.expect(f"{first}-1\n")
    finally:
        script.process.kill()
        kubelet.close()


def test_meshes_with_different_pods_have_different_spares(kubelet, options, tmp_path):
    judges = {"judges": {"containers": [{"name": "host", "image": "judge:2"}]}}
    job = KubernetesJob({"a": 1, "judges": 1, "b": 1}, mesh_specs=judges, spares=1, **options)
    job.apply(tmp_path / "job.json")
    images = [pod["spec"]["containers"][0]["image"] for pod in kubelet.wait_for_pods(5)]
    assert images == ["trainer:1", "judge:2", "trainer:1", "trainer:1", "judge:2"]
    job.kill()


def test_the_objects_hold_what_was_asked_for(kubelet, options, tmp_path):
    mounts = [{"name": "data", "mountPath": path} for path in ("/a", "/b")]
    job = KubernetesJob(
        {"trainers": 1, "judges": 1},
        resources={"cpu": 0.5, "nvidia.com/gpu": 8},
        labels={"team": "vision"},
        bulk_port=7778,
        pod_spec={
            "automountServiceAccountToken": None,
            "volumes": [{"name": "data", "emptyDir": {}}],
            "containers": [{"name": "host", "volumeMounts": mounts}],
        },
        mesh_specs={"judges": {"containers": [{"name": "host", "image": "judge:2"}]}},
        **options,
    )
    job.apply(tmp_path / "job.json")
    trainer, judge, secret, service = objects = kubelet.everything()
    name = service["metadata"]["name"]
    assert service["spec"]["clusterIP"] == "None"
    for each in objects:
        assert each["metadata"]["labels"] == {"team": "vision", **service["spec"]["selector"]}
    for each in trainer, judge, secret:
        assert each["metadata"]["ownerReferences"][0]["uid"] == service["metadata"]["uid"]
    for pod, image in (trainer, "trainer:1"), (judge, "judge:2"):
        spec, (host,) = pod["spec"], pod["spec"]["containers"]
        assert (spec["hostname"], spec["subdomain"]) == (pod["metadata"]["name"], name)
        assert "automountServiceAccountToken" not in spec
        assert host["image"] == image
        assert host["command"][-2:] == ["--bulk-port", "7778"]
        assert [each["containerPort"] for each in host["ports"]] == [7777, 7778]
        amounts = {"cpu": "500m", "nvidia.com/gpu": "8"}
        assert host["resources"] == {"requests": amounts, "limits": amounts}
        paths = [each["mountPath"] for each in host["volumeMounts"]]
        assert paths == ["/var/run/secrets/actormesh", "/dev/shm", "/a", "/b"]
    assert job._credentials.token not in json.dumps([trainer, judge, service])

    neighbour = KubernetesJob({"trainers": 1}, **options)
    neighbour.apply()
    job_load(tmp_path / "job.json").kill()
    assert (job.active, neighbour.active) == (False, True)
    job.kill()
    neighbour.kill()
    assert kubelet.everything() == []


def test_a_job_that_has_lost_a_pod_before_it_was_ready_is_replaced(kubelet, options):
    KubernetesJob({"trainers": 2}, **options).apply()
    old = kubelet.everything()
    kubelet.report(old[1], phase="Failed", reason="Evicted")
    job = KubernetesJob({"trainers": 2}, **options)
    job.apply()
    new = kubelet.everything()
    assert job.active and len(new) == 4
    assert not {o["metadata"]["name"] for o in old} & {n["metadata"]["name"] for n in new}
    assert old[2]["data"] != new[2]["data"]


@pytest.mark.parametrize(
    ("phase", "state", "words"),
    [
        (
            "Failed",
            {"terminated": {"exitCode": 1, "reason": "Error", "message": "No module named x\n"}},
            "exit code 1, Error: No module named x",
        ),
        ("Running", {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, "137, OOMKilled"),
        ("Pending", {"waiting": {"reason": "InvalidImageName", "message": "bad"}}, "Name: bad"),
    ],
)
def test_a_failed_pod_raises_and_leaves_nothing(kubelet, options, phase, state, words):
    def fail():
        kubelet.report_container(kubelet.wait_for_pods(2)[1], phase, state=state)

    message = failure_of(KubernetesJob({"trainers": 2}, **options), fail)
    assert "-1 has failed: " in message and message.endswith(words)
    assert kubelet.everything() == []


def test_a_deleted_pod_raises(kubelet, options):
    def delete():
        kubelet.request("DELETE", f"pods/{kubelet.wait_for_pods(1)[0]['metadata']['name']}")

    assert "deleted" in failure_of(KubernetesJob({"trainers": 1}, **options), delete)


def test_a_wait_outlasts_a_server_that_is_away(kubelet, options, monkeypatch, capsys):
    def away(*args, **kwargs):
        monkeypatch.setattr(Namespace, "find", find)
        kubelet.report(kubelet.list("pods")[0], phase="Failed", reason="Evicted", message="no disk")
        raise ConnectionError("the server is away")

    find = Namespace.find
    monkeypatch.setattr(Namespace, "find", away)
    with pytest.raises(RuntimeError, match="has failed: Evicted: no disk"):
        KubernetesJob({"trainers": 1}, **options).state()
    assert "the server is away" in capsys.readouterr().err


def test_creation_outlasts_throttling_conflicts_and_lost_answers(cluster, kubelet, tmp_path):
    faults = {
        "services": [(503, "ServiceUnavailable", 0), "lost"],
        "secrets": [(429, "TooManyRequests", 1)],
        "pods": [None, (409, "Conflict", 0), (500, "ServerTimeout", 0), "lost"],
    }
    with contextlib.closing(Gateway(cluster, faults)) as gateway:
        server = f"http://127.0.0.1:{gateway.server_port}"
        path = cluster.write_kubeconfig(tmp_path / "config", "admin", kubelet.namespace, server)
        job = KubernetesJob({"trainers": 3}, image="x", kubeconfig=path)
        job.apply()
        *owned, service = kubelet.everything()
        owners = [each["metadata"]["ownerReferences"][0]["uid"] for each in owned]
        assert owners == [service["metadata"]["uid"]] * 4
        assert not any(faults.values())
        throttled, repeated = gateway.posts["secrets"]
        assert repeated - throttled >= 1
        job.kill()

        faults["pods"] += [None, (429, "TooManyRequests", 3600)]
        with pytest.raises(ConnectionError, match=r"refused POST pods .*: not now"):
            job.apply()
    assert kubelet.everything() == []


def test_the_report_of_a_lost_host_says_what_became_of_its_pod(kubelet, options, run):
    source = """
        import json, queue
        from mesh_client.job.kubernetes import KubernetesJob

        failures = queue.Queue()
        mesh_client.unhandled_fault_hook = failures.put
        hosts = KubernetesJob({"trainers": 4}, **json.loads(sys.argv[1])).state().trainers
        meshes = [hosts.slice(hosts=index).spawn_procs() for index in range(4)]
        say("up", [procs.initialized.get() for procs in meshes])
        for _ in meshes:
            say(failures.get())
    """
    script = run(source, json.dumps(options | {"python": sys.executable, "port": free_port()}))
    try:
        full, evicted, preempted, gone = pods = kubelet.wait_for_pods(4)
        names = [pod["metadata"]["name"] for pod in pods]
        kubelet.run(*pods)
        script.expect("up")
        killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
        kubelet.report_container(full, "Failed", state=killed)
        kubelet.report(evicted, phase="Failed", reason="Evicted", message="low on disk")
        target = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
        kubelet.report(preempted, conditions=[target])
        about = {key: gone["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {"metadata": {"name": "e"}, "involvedObject": about, "reason": "Preempted"}
        kubelet.request("POST", "events", event)
        kubelet.request("DELETE", f"pods/{names[3]}")
        for name in names:
            end(kubelet.processes[name])
        assert script.wait() == 0, script.stderr
    finally:
        kubelet.close()
    causes = [
        "has failed: exit code 137, OOMKilled",
        "has failed: Evicted: low on disk",
        "has failed: PreemptionByScheduler",
        "was deleted; Preempted",
    ]
    for name, cause in zip(names, causes, strict=True):
        assert f"; its pod {name} {cause}\n" in script.stdout


def test_ctrl_c_ends_a_wait_that_shows_warnings(kubelet, options, run):
    source = """
        import json
        from mesh_client.job.kubernetes import KubernetesJob
        KubernetesJob({"trainers": 1}, **json.loads(sys.argv[1])).state()
    """
    script = run(source, json.dumps(options))
    (pod,) = kubelet.wait_for_pods(1)
    about = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
    event = {"type": "Warning", "reason": "FailedMount", "message": "no such volume"}
    kubelet.request("POST", "events", {"metadata": {"name": "e"}, "involvedObject": about, **event})
    kubelet.report_container(pod, "Pending", state={"waiting": {"reason": "ContainerCreating"}})
    eventually(lambda: "ContainerCreating (FailedMount: no such volume)" in script.stderr)
    script.press_ctrl_c()
    assert script.wait() != 0
    assert kubelet.everything() == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"mesh_specs": {"b": {"nodeSelecter": {}}}}, 'unknown field "spec.nodeSelecter"'),
        ({"resources": {"memory": "lots"}}, "quantities must match"),
        ({"labels": {"team": "a b"}}, 'metadata.labels: Invalid value: "a b"'),
        ({"namespace": "absent"}, 'namespaces "absent" not found'),
        ({"context": "guest"}, 'User "guest" cannot create resource "services"'),
    ],
)
def test_a_rejected_job_raises_and_leaves_nothing(kubelet, options, changes, words):
    job = KubernetesJob({"a": 1, "b": 1}, **options | changes)
    with pytest.raises(RuntimeError, match=words):
        job.state()
    assert not job.active
    assert kubelet.everything() == []


def test_a_job_stays_in_the_context_that_it_was_made_in(cluster, kubelet, tmp_path, monkeypatch):
    path = cluster.write_kubeconfig(tmp_path / "config", namespace=kubelet.namespace)
    monkeypatch.setenv("KUBECONFIG", str(path))
    KubernetesJob({"trainers": 1}, image="x").apply("job.json")
    assert len(kubelet.everything()) == 3

    cluster.write_kubeconfig(path, server=f"https://{own_address()}:{free_port()}")
    with pytest.raises(ConnectionError, match="cannot reach Kubernetes at https://127"):
        job_load("job.json").kill()

    cluster.write_kubeconfig(path, current="guest")
    job_load("job.json").kill()
    assert kubelet.everything() == []


def test_a_kubeconfig_that_is_named_must_be_usable(cluster, tmp_path):
    with pytest.raises(ValueError, match="absent: there is no such file"):
        Location.find(None, None, None)
    with pytest.raises(ValueError, match="name staging"):
        Location.find(os.fspath(cluster.kubeconfig), "staging", None)
    (tmp_path / "damaged").write_text("{")
    with pytest.raises(ValueError, match=r"cannot use the kubeconfig .*damaged"):
        Location.find("damaged", None, None)


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    job = KubernetesJob({"trainers": 1}, image="x")
    with pytest.raises(ModuleNotFoundError, match=r"actormesh\[kubernetes\]"):
        job.apply()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"image": ""}, "image must be a string"),
        ({"port": 0}, "port must be a number"),
        ({"env": {"SEED": 1}}, r"env\['SEED'\] must be a string, not 1"),
        ({"labels": ["a"]}, "labels must be a mapping"),
        ({"pod_spec": {"volumes": {1}}}, "pod_spec must hold only what JSON can"),
        ({"mesh_specs": {"b": {}}}, r"mesh_specs names \['b'\]"),
    ],
)
def test_a_bad_argument_is_named(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        KubernetesJob({"a": 1}, **{"image": "x", **changes})


def test_a_submitted_jobs_pods_exit_and_are_deleted_once_they_are_read(kubelet, options, tmp_path):
    terminal = Terminal(tmp_path / "project", dict(os.environ))
    table = options | {"kind": "kubernetes", "hosts": 2}
    table |= {"python": sys.executable, "port": free_port()}
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
    terminal.write({"mesh.toml": "\n".join(["[hosts.pods]", *lines])})
    with ThreadPoolExecutor(1) as pool:
        submitting = pool.submit(terminal.submit, "--hosts", "pods", "train.py", "pods", AWKWARD)
        kubelet.run(*(pods := kubelet.wait_for_pods(2)))
        job = submitting.result()
    names = [pod["metadata"]["name"] for pod in pods]
    terminal.expect(job, f"arguments {json.dumps([AWKWARD])}\n")
    assert json.loads(terminal.join(job, "HOSTNAME")) == [["synced", name] for name in names]
    assert [kubelet.processes[name].wait(WAIT) for name in names] == [7, 0]
    ending = {"terminated": {"exitCode": 7, "reason": "Error"}}
    kubelet.report_container(pods[0], "Failed", state=ending)
    assert "exited with code 7" in terminal.mesh("wait", "--job", job, status=7)
    assert "cannot be read" not in terminal.mesh("logs", "--job", job)
    assert kubelet.everything() == []
