"""Two real processes under `jax.distributed`, on loopback."""

import json
import re
import socket
import sys
from dataclasses import replace

import jaxtui
from jaxtui.dumps.reading.series import DumpSeries
from tests.support.dumps import rewritten, said_at, saved, stop_of

PROGRAM = """
import jaxtui
port, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    f"127.0.0.1:{port}", 2, index, coordinator_bind_address=f"127.0.0.1:{port}"
)
P = jax.sharding.PartitionSpec
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
def body(shard):
    jaxtui.breakpoint()
    return jax.lax.psum(shard, "d")
step = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P()))
for i in range(2):
    own = np.full(1, 1000 * (index + 1) + i)
    x = jax.make_array_from_process_local_data(jax.sharding.NamedSharding(mesh, P("d")), own)
    total = np.asarray(step(x)).item()
print(f"process {index} finished with {total}")
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_dumps_carry_their_process_and_are_grouped_by_stop(programs):
    programs.write(PROGRAM)
    port = free_port()
    for index, job in enumerate([programs.submit(port, index) for index in (0, 1)]):
        assert f"process {index} finished with 3002" in job.finish()
        assert len(re.findall(rf"^Stopped at .*, process {index}\)$", job.log, re.M)) == 2
    stops = [jaxtui.load(path) for path in programs.dumps]
    found = sorted((stop.process, stop.hit, stop.locals["shard"].item()) for stop in stops)
    assert found == [(0, 1, 1000), (0, 2, 1001), (1, 1, 2000), (1, 2, 2001)]

    groups = json.loads(programs.jaxtui("show", "jaxtui-dumps", "--json").stdout)
    assert [[(one["hit"], one["process"]) for one in group] for group in groups] == [
        [(1, 0), (1, 1)],
        [(2, 0), (2, 1)],
    ]
    lines = ["stop", "stop 4", "diff shard", "up", "p x"]
    listed, _, changed, _, spread = said_at(programs.folder / "jaxtui-dumps", *lines)
    assert listed.startswith("program.py:11, hit 1, in all 2 processes:\n* 1 ")
    assert re.match("shard against hit 1, .*process 1:", changed)
    assert "held in part by other processes" in spread


def test_processes_take_turns_at_one_terminal(programs):
    port = free_port()
    both = f"sh -c 'python program.py {port} 1 & python program.py {port} 0; wait'"
    terminal = programs.in_terminal(PROGRAM, command=both)
    seen = set()
    for _ in range(4):

        def new_stop():
            found = terminal.in_app and re.search(r"hit (\d) · process (\d)", terminal.text)
            return found and found.groups() not in seen and found.groups()

        terminal.wait_until(new_stop)
        seen.add(stop := new_stop())
        terminal.type("p shard.item() * 7\r")
        terminal.wait_for(str((1000 * (int(stop[1]) + 1) + int(stop[0]) - 1) * 7))
        terminal.type("c\r\x1b")
    assert terminal.wait_for_status() == 0 and terminal.is_restored
    assert terminal.text.count("finished with 3002") == 2
    assert "hh" not in "".join(re.findall(r"\x1b\[\?1049([hl])", terminal.raw))


def test_q_does_not_wait_for_the_peers(programs):
    programs.write("atexit.register(print, 'cleaned up')", PROGRAM)
    port = free_port()
    programs.submit(port, 0)
    done = programs.run(command=[sys.executable, "program.py", str(port), "1"], typed=["q"])
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "cleaned up")


def test_a_second_run_makes_groups_of_its_own_and_is_the_one_that_opens(tmp_path):
    path = saved(replace(stop_of(), process=0), tmp_path, "template")
    for time, (pid, process) in enumerate([(10, 0), (20, 0), (21, 1)]):
        fields = {"time": time, "pid": pid, "process": process, "processes": 2}
        rewritten(path, lambda label, f=fields: label.update(f), "jaxtui.json", f"{pid}.jaxtui")
    series = DumpSeries([str(tmp_path)], print)
    assert [[item.label.pid for item in group] for group in series.groups] == [[10], [20, 21]]
    assert (series.opening_position, series.before(1)) == (1, None)
    assert series.listing()[0] == "model.py:2, hit 1, in process 0 of 2:"
