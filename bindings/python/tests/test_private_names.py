"""A PyTorch that has lost one of its private names stops only the job that needs it."""

import pytest
from conftest import needs_loaders, run

pytest.importorskip("torch")

PROGRAM = """
    import os, pkgutil, re, sys, warnings, torch
    real = pkgutil.resolve_name
    pkgutil.resolve_name = lambda name: real(name + "_gone" * name.endswith(sys.argv[1]))
    import pinpool.torch
    def loader():
        assert list(pinpool.torch.DataLoader(range(2), num_workers=1)) == [0, 1]
    def offload():
        model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(4)))
        pinpool.torch.offload(model, "cpu", host_budget="400KB"), model(torch.ones(300))
        assert model[3].weight.double().isfinite().all()
    jobs = {"loader": loader, "install": pinpool.torch.install, "offload": offload}
    jobs["save"] = lambda: pinpool.torch.save_async({}, "a.pt").result()
    jobs["files"] = lambda: pinpool.torch.save_file({}, "a") or pinpool.torch.load_file("a")
    for name, job in jobs.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                job()
            except RuntimeError as error:
                warnings.warn(str(error))
        if any(re.search(f"{sys.argv[1]}.*upgrade pinpool", str(each.message)) for each in caught):
            print(name)
"""


@pytest.mark.parametrize(
    "name, complaining",
    [
        pytest.param("_BaseDataLoaderIter", "loader install", marks=needs_loaders),
        pytest.param("collate_tensor_fn", "loader install", marks=needs_loaders),
        ("_save", "save"),
        ("_storage_Use_Count", "offload"),
        ("_set_storage_data_ptr_access_error_msg", ""),
    ],
)
def test_only_the_job_that_needs_a_missing_name_says_so(tmp_path, name, complaining):
    assert run(PROGRAM, name, cwd=tmp_path).split() == complaining.split()
