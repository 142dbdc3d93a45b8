from pathlib import Path

import pytest

from lfp_lightning.runs import new_run_dir


def test_runs_that_start_in_the_same_second_get_their_own_directories():
    directories = {new_run_dir(None, "parity") for _ in range(3)}
    assert directories == set(Path("runs").glob("parity-*"))
    assert len(directories) == 3


def test_an_empty_directory_is_used_and_one_in_use_is_left_alone():
    Path("mine").mkdir()
    assert new_run_dir("mine", "x") == Path("mine")
    Path("mine/notes.txt").touch()
    assert [new_run_dir("mine", "x").name for _ in range(2)] == ["mine-2", "mine-3"]


def test_a_run_in_the_working_directory_gets_a_folder_inside_it():
    assert new_run_dir(".", "parity").resolve().parent == Path.cwd()


def test_a_file_is_refused():
    Path("notes").touch()
    with pytest.raises(ValueError, match="is a file"):
        new_run_dir("notes", "x")
