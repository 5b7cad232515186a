"""What is decided about GPUs, cores and a rank's place in a world, as plain code."""

import pytest

from mesh_api.v1.allocation_pb2 import DeviceChoice
from mesh_server.coordinator.state.devices import HostGpus, choose
from mesh_server.devices.visible import parse_visible
from mesh_server.host.capacity import Cgroup
from mesh_server.model.errors import RefusedError
from mesh_server.model.shape import Shape
from mesh_server.model.world import device_index, gpus_by_local_rank, place_in_world


@pytest.mark.parametrize(
    ("setting", "present", "gpus"),
    [
        (None, 2, ["0", "1"]),
        (None, 0, []),
        ("", 2, []),
        ("-1", 2, []),
        ("NoDevFiles", 2, []),
        ("3, 1", 4, ["3", "1"]),
        ("0,2,-1,1", 4, ["0", "2"]),
        ("0,9,1", 4, ["0"]),
        ("1,1", 4, []),
        ("GPU-8932f937,GPU-0a1b", 8, ["GPU-8932f937", "GPU-0a1b"]),
        ("MIG-c7384736", 1, ["MIG-c7384736"]),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(setting, present, gpus):
    assert parse_visible(setting, present) == gpus


def test_free_gpus_skip_those_that_are_held():
    host = HostGpus("node1", 4, {0: ["trainers"], 2: ["trainers", "judges"]})
    assert choose(DeviceChoice(free=True), 2, host) == [1, 3]
    assert choose(DeviceChoice(indices=[2, 0]), 2, host) == [2, 0]
    with pytest.raises(
        RefusedError, match=r"3 GPUs on node1, .* 2 free of 4.*'judges', 'trainers'"
    ):
        choose(DeviceChoice(free=True), 3, host)
    with pytest.raises(ValueError, match="GPU 4, but node1 has 4 GPUs"):
        choose(DeviceChoice(indices=[0, 4]), 2, host)


@pytest.mark.parametrize(
    ("devices", "indices"),
    [([], [0, 1, 2, 3]), ([6, 4], [0, 1, 0, 1]), ([5, 5, 2, 2], [0, 0, 1, 1]), ([3], [0] * 4)],
)
def test_procs_take_the_devices_in_turn(devices, indices):
    assert [device_index(slot, devices) for slot in range(4)] == indices


@pytest.mark.parametrize(
    ("indices", "gpus"),
    [([0, 1], None), ([2, 3], ["c", "d"]), ([1, 3], ["b", "d"]), ([1, 5], None), ([6], ["c"])],
)
def test_gpus_are_hidden_only_where_local_rank_would_miss_them(indices, gpus):
    assert gpus_by_local_rank(list("abcd"), indices) == gpus
    assert gpus_by_local_rank([], indices) is None


CLUSTER = Shape.from_sizes({"hosts": 2, "gpus": 4})
ONE_HOST = Shape.from_sizes({"dp": 2, "tp": 2})
NESTED = Shape.from_sizes({"racks": 2, "hosts": 2, "gpus": 2})


@pytest.mark.parametrize(
    ("mesh", "hosts", "world", "local_ranks", "group_ranks"),
    [
        (CLUSTER, 2, CLUSTER, "01230123", "00001111"),
        (CLUSTER, 2, CLUSTER.flatten("r").split(r=("a", "b"), b=1), "01230123", "00001111"),
        (CLUSTER, 2, CLUSTER.rename(hosts="dp"), "01230123", "00001111"),
        (CLUSTER, 2, CLUSTER.select(gpus=slice(2, 4)), "0101", "0011"),
        (CLUSTER, 2, CLUSTER.select(gpus=3), "00", "01"),
        (CLUSTER, 2, CLUSTER.select(hosts=1), "0123", "0000"),
        (CLUSTER, 2, CLUSTER.flatten("r").select(r=slice(3, 7)), "0012", "0111"),
        (CLUSTER, 1, CLUSTER.flatten("r"), "01230123", "00001111"),
        (ONE_HOST, 1, ONE_HOST, "0123", "0000"),
        (ONE_HOST, 1, ONE_HOST.rename(dp="hosts"), "0123", "0000"),
        (NESTED, 2, NESTED, "01010101", "00112233"),
    ],
)
def test_local_ranks_follow_the_machines(mesh, hosts, world, local_ranks, group_ranks):
    places = [place_in_world(rank, world, mesh, hosts) for rank in world.ranks()]
    assert [each.rank for each in places] == list(range(len(world)))
    assert "".join(str(each.local_rank) for each in places) == local_ranks
    assert "".join(str(each.group_rank) for each in places) == group_ranks
    for each in places:
        assert len(each.neighbours) == group_ranks.count(str(each.group_rank))
        assert each.groups == len(set(group_ranks))


def cgroup(folder, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return Cgroup(folder, folder / "membership")


def test_limits_of_cgroup_v2_come_from_the_parents_too(tmp_path):
    files = {
        "job/cpu.max": "250000 100000",
        "job/step/cpu.max": "max 100000",
        "job/memory.max": "max",
        "job/step/memory.max": 4096,
        "other/cpu.max": "100000 100000",
    }
    group = cgroup(tmp_path, "0::/job/step", files)
    assert (group.cpu_quotas(), group.memory_limits()) == ([2.5], [4096])


def test_limits_of_cgroup_v1_are_found_in_a_container_that_sees_only_its_own(tmp_path):
    files = {
        "cpu/cpu.cfs_quota_us": 150000,
        "cpu/cpu.cfs_period_us": 50000,
        "memory/memory.limit_in_bytes": 8192,
    }
    group = cgroup(tmp_path, "4:cpu,cpuacct:/docker/a:b\n3:memory:/docker/a:b", files)
    assert (group.cpu_quotas(), group.memory_limits()) == ([3], [8192])


def test_no_quota_is_no_limit(tmp_path):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    assert cgroup(tmp_path, "1:cpu:/", files).cpu_quotas() == []
    assert Cgroup(tmp_path / "absent", tmp_path / "absent").memory_limits() == []
