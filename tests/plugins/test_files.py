import os
import stat
import threading

import pytest

from dualrl_plugins.core.files import atomic_write


def write(path, content=b"new"):
    with atomic_write(path) as file:
        file.write(content)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_has_its_mode_even_while_it_is_written(tmp_path, mode):
    write(path := tmp_path / "model", b"old")
    path.chmod(mode)
    with atomic_write(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_link_is_followed_whether_or_not_its_target_exists(tmp_path):
    (link := tmp_path / "latest").symlink_to("model")
    for content in (b"first", b"second"):
        write(link, content)
        assert link.is_symlink() and (tmp_path / "model").read_bytes() == content


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("~/model")
    assert list(tmp_path.glob("*/model")) == [tmp_path / "home/model"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=write, args=(pipe,), daemon=True).start()
    assert pipe.read_bytes() == b"new" and pipe.is_fifo()


def test_an_error_leaves_the_old_file_and_nothing_else(tmp_path):
    write(path := tmp_path / "model", b"old")
    with pytest.raises(ZeroDivisionError), atomic_write(path) as file:
        file.write(b"%d" % (1 / 0))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
