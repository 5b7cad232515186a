"""Tensors in torch's named shared memory, which one process makes and another holds."""

import os

from support import eventually


def test_a_tensor_outlives_its_maker_and_the_job_and_then_its_file_goes(run):
    source = """
        import torch

        def make():
            torch.kept = storage = torch.UntypedStorage._new_using_filename_cpu(8).fill_(7)
            return storage._share_filename_cpu_()

        procs = this_host().spawn_procs()
        maker = procs.spawn("maker", Runner)
        handles = [maker.run.call_one(make).get()]
        first = torch.UntypedStorage._new_shared_filename_cpu(*handles[0])
        handles.append(maker.run.call_one(make).get())
        second = torch.UntypedStorage._new_shared_filename_cpu(*handles[1])
        procs.stop().get()
        say(first[0])
        del first
        mesh_client.shutdown_context().get()
        say(second[0])
        del second
        say(*(handle[1].decode() for handle in handles))
    """
    *values, names = run(source).succeed()
    assert values == ["7", "7"]
    eventually(lambda: not any(os.path.exists(f"/dev/shm{name}") for name in names.split()))
