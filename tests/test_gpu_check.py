"""How scripts/gpu_check.py treats its steps, which are small scripts here. The rehearsal runs the real ones."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import gpu_check
from scripts.gpu_check import Check, Step

from .support.processes import assert_succeeds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gpu-check runs on Linux")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    for name in ("ROOT", "WORK"):
        monkeypatch.setattr(gpu_check, name, tmp_path)
    monkeypatch.setattr(gpu_check, "IMPORT_FOLDERS", [tmp_path])  # The lock of a real build must be left alone.


def shell(name, script):
    return Step(name, ["sh", "-c", script])


def results_in(folder):
    rows = [[cell.strip() for cell in line.split("|")] for line in (folder / "table.md").read_text().splitlines()]
    return {row[1]: " ".join(row[2:4]).strip() for row in rows}


def test_a_step_that_is_out_of_time_keeps_its_rows_and_leaves_no_process_or_lock(tmp_path):
    (lock := tmp_path / "optimum/quanto/library/extensions/cuda/build/lock").parent.mkdir(parents=True)
    # Each sleeper keeps the output open, so a step ends only if its whole group is killed.
    timed = shell("time-x", "echo '| what | qrepack |'; echo '| a figure | 1 ms | | |'; sleep 600 & wait")
    check = Check([], 2, "9.0")
    with ThreadPoolExecutor() as pool:
        build = pool.submit(check.build_quanto, shell("quanto-cuda", f"touch {lock} began; sleep 600 & wait"))
        assert (check.run(timed), build.result(), check.run(shell("later", "true"))) == (False, False, False)
    late = dict.fromkeys(["time-x", "quanto-cuda", "later"], "FAILED out of time")
    assert results_in(tmp_path) == {"a figure": "1 ms", **late}
    assert ((tmp_path / "began").exists(), lock.exists()) == (True, False)


def test_only_the_quanto_that_python_imports_loses_its_lock(tmp_path, monkeypatch):
    folders = [tmp_path / name for name in ("without-quanto", "imported", "shadowed")]
    monkeypatch.setattr(gpu_check, "IMPORT_FOLDERS", folders)
    locks = [folder / "optimum/quanto/library/extensions/cpp/build/lock" for folder in folders[1:]]
    for lock in locks:
        lock.parent.mkdir(parents=True)
        lock.touch()
    assert Check([], 60, "9.0").build_quanto(shell("quanto-cpu", "true"))
    assert [lock.exists() for lock in locks] == [False, True]


@pytest.mark.parametrize("wanted", [[], ["first"]])
def test_the_other_steps_go_on_after_a_failure_or_run_alone(tmp_path, monkeypatch, wanted):
    monkeypatch.setattr(gpu_check, "BUILD", "")
    monkeypatch.setattr(gpu_check, "FIRST_STAGES", [[Step("sanitizer", ["no-such-tool"])], [shell("first", "true")]])
    monkeypatch.setattr(gpu_check, "QUANTO_BUILDS", [shell("quanto-cuda", "exit 3"), shell("quanto-cpu", "true")])
    monkeypatch.setattr(gpu_check, "LAST_STAGES", [[shell("last", "test -n $CUDA_HOME -a ! -e $CUDA_HOME")]])
    check = Check(wanted, 60, "9.0")
    with ThreadPoolExecutor() as pool:
        check.run_all(pool)
    others = {"sanitizer": "FAILED there is no no-such-tool", "quanto-cuda": "FAILED exit status 3"}
    others |= {"quanto-cpu": "ok", "last": "ok"}
    assert results_in(tmp_path) == {"build": "ok", "first": "ok"} | ({} if wanted else others)
    assert check.failed == (not wanted)


def test_the_summary_is_short_and_keeps_what_matters_most(tmp_path):
    (out := tmp_path / "out").mkdir()
    figures = 'for i in $(seq 900); do echo "| figure $i    |  1 ms | copy: 1 ms | 1.00x |"; done'
    check = Check([], 60, "9.0", out)
    check.run(shell("time-x", f"{figures}; echo '| qint8 beats dequantizing up to | 8 rows | | |'"))
    check.run(shell("models", "echo 'FAILED test_a - wrong'; seq 50; exit 1"))
    summary = check.summary("A GPU.")
    assert 7000 < len(summary) < 8000
    for words in ("time-x: ok", "models: FAILED", "test_a - wrong", "dequantizing up to | 8 rows", "Left out: "):
        assert words in summary
    assert "figure 900" in results_in(out)
    assert sorted(path.name for path in out.iterdir()) == ["models.log", "table.md", "time-x.log"]


def test_the_crossings_and_the_hosts_cost_follow_the_kernels_tests():
    names = [stage[0].name for stage in gpu_check.FIRST_STAGES]
    assert names[:3] == ["kernels", "time-crossings", "time-calls"]


@pytest.mark.parametrize(("wanted", "result"), [([], "skipped name it to rehearse it"), (["time-x"], "ok")])
def test_a_rehearsal_times_only_what_is_named(tmp_path, monkeypatch, wanted, result):
    monkeypatch.setattr(gpu_check, "IS_REHEARSAL", True)
    assert Check(wanted, 60, "9.0").run(shell("time-x", "true"))
    assert results_in(tmp_path) == {"time-x": result}


def test_the_script_needs_only_the_standard_library_to_start():
    assert "memcheck" in assert_succeeds("-S", "scripts/gpu_check.py", "--help")
