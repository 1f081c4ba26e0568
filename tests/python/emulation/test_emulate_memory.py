"""Under emulation, a tensor reuses the memory of a freed one."""

import multiprocessing
import resource

import psutil
import torch

import amp_regress

MIB = 1 << 20


def filled(mebibytes, value=1):
    return torch.full((int(mebibytes * MIB),), value, dtype=torch.uint8)


def page_faults(sizes):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for mebibytes in sizes:
        filled(mebibytes)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_later_tensors_of_about_the_same_size_need_no_fresh_pages():
    """glibc would map each anew, which takes at least a fault for every huge page."""
    with amp_regress.emulate("a100"):
        page_faults([65.9])
        assert page_faults(65.9 - step / 20 for step in range(20)) < 20 * 32


def test_living_tensors_share_no_memory():
    generator, living = torch.Generator().manual_seed(0), {}
    with amp_regress.emulate("a100"):
        for value in range(250):
            place, kibibytes = torch.randint(8, 40, (2,), generator=generator).tolist()
            living[place] = filled(kibibytes / 1024, value), value
    assert all((tensor == value).all() for tensor, value in living.values())


def test_unused_memory_goes_back_when_the_emulation_ends():
    process = psutil.Process()
    with amp_regress.emulate("a100"):
        outliving = filled(70)
        filled(70)
        held = process.memory_info().rss
    del outliving
    assert process.memory_info().rss < held - 128 * MIB


def test_a_forked_worker_can_allocate():
    with amp_regress.emulate("a100"):
        filled(0.02)
        worker = multiprocessing.get_context("fork").Process(target=filled, args=(0.02,))
        worker.start()
        worker.join(20)
        worker.kill()
    assert worker.exitcode == 0
