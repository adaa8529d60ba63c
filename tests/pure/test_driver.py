"""The sysfs trees here are made up, from version strings in public reports."""

import pytest

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.driver import Driver, check_pair, host_driver
from ibstack.core.manifest import Manifest


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, Driver("none")),
        ({"module/mlx5_core/refcnt": "0"}, Driver("none")),
        ({"class/infiniband/rxe0/node_type": "1: CA"}, Driver("inbox")),
        ({"module/ib_core/refcnt": "1", "module/mlx5_core/version": "5.0-0"}, Driver("inbox")),
        ({"module/ib_core/refcnt": "1", "module/mlx4_core/version": "4.0-0"}, Driver("inbox")),
        ({"module/mlx4_core/version": "4.9-4.1.7"}, Driver("MOFED", "4.9-4.1.7")),
        ({"module/mlx5_core/version": "5.8-4.1.5\n"}, Driver("MOFED", "5.8-4.1.5")),
        ({"module/mlx5_core/version": "24.10-2.1.8"}, Driver("MOFED", "24.10-2.1.8")),
        ({"module/mlx5_core/version": "25.07-0.9.7"}, Driver("DOCA", "25.07-0.9.7")),
    ],
)
def test_the_driver_is_told_from_sysfs_and_only_mofed_4_is_refused(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    driver = host_driver(tmp_path)
    assert driver == expected
    if driver.version.startswith("4."):
        with pytest.raises(IbstackError, match=r"MOFED 4\.9-4\.1\.7.*the image has rdma-core"):
            check_pair(driver, Manifest())
    else:
        check_pair(driver, Manifest())
