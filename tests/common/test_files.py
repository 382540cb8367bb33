import pytest

from psgd_bench.common.files import remove_unfinished, replacing


def test_an_error_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "a[1]"
    with replacing(path) as file:
        file.write(b"old")
    with pytest.raises(KeyError), replacing(path) as file:
        file.write(b"new")
        raise KeyError
    (tmp_path / "a[1].7.part").touch()  # As a killed process leaves it.
    remove_unfinished(path)
    assert [(found.name, found.read_bytes()) for found in tmp_path.iterdir()] == [("a[1]", b"old")]
