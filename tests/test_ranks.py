"""Ranks that fail, hang or disagree. No torchrun here: it would end the others for us."""

import json
import shutil
import socket
import subprocess

import pytest
import torch
from helpers import arguments, finish, prose, small_flags, start

TRAIN = """
import json, os, sys, time
import torch._dynamo
import torch.distributed as dist
from config import make_settings
from errors import run_command
from plan import load_data
from train import Evaluation, train
from data import Sampler

rank, examples = int(os.environ["RANK"]), Sampler.examples
settings = make_settings(**json.loads(sys.argv[1]))

def main(evaluation=None):
    train(settings, load_data(settings), evaluation)

def on_rank_1(trouble):
    Sampler.examples = lambda s, n, *a: trouble() if rank and n == 2 else examples(s, n, *a)
    dist.destroy_process_group = lambda: time.sleep(600)  # as NCCL's would wait
"""


def two(*commands, env=None):
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    shared = place | {"WORLD_SIZE": "2"} | (env or {})
    return [
        start(*command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank, command in enumerate(commands)
    ]


@pytest.fixture
def script(corpus, tmp_path):
    started = []

    def script(ending, env=None, **flags):
        (tmp_path / "script.py").write_text(TRAIN + ending)
        command = tmp_path / "script.py", json.dumps(small_flags(corpus, tmp_path / "run", **flags))
        started.extend(two(command, command, env=env))
        return started

    yield script
    for process in started:
        process.kill()


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize("call", ["run_command(main)", "main()"])
def test_a_rank_that_raises_prints_and_leaves(call, where, script):
    if where == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first, second = script(f"on_rank_1(lambda: open('/no/room'))\n{call}", device=where)
    assert "/no/room" in finish(second, status=1, seconds=60)[1]
    said = finish(first, status=1, seconds=60)[1]
    assert ("another rank has ended" if "run_command" in call else "Traceback") in said


def test_a_stuck_rank_ends_the_job_but_a_late_one_does_not(script):
    ending = "time.sleep(6 * rank)\non_rank_1(lambda: time.sleep(600))\nrun_command(main)"
    first, _ = script(ending, env={"FLATGPT_TIMEOUT": "4"})
    _, err = finish(first, status=1, seconds=60)
    assert "parameters" in err and "raise FLATGPT_TIMEOUT" in err


# Pauses gloo's threads before each time they take Python's lock, as a busy machine may.
PAUSE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>
int pthread_setspecific(unsigned key, const void *value) {
    char thread[17] = "";
    prctl(PR_GET_NAME, thread);
    if (value && strstr(thread, "gloo_runloop")) usleep(50000);
    return ((int (*)(unsigned, const void *)) dlsym(RTLD_NEXT, "pthread_setspecific"))(key, value);
}
"""


def test_a_script_can_train_twice_and_ends_cleanly(script, tmp_path):
    env = {}
    if shutil.which("cc") and shutil.which("ldd"):
        env["LD_PRELOAD"] = str(tmp_path / "pause.so")
        build = ["cc", "-shared", "-fPIC", "-o", env["LD_PRELOAD"], "-xc", "-", "-ldl"]
        subprocess.run(build, input=PAUSE, text=True, check=True)
    for process in script("main()\nmain()", env=env, steps=1):
        finish(process, seconds=120)


def test_ctrl_c_on_one_rank_stops_all_after_the_evaluation(script, tmp_path):
    ending = """
def compute(model, machine):
    if rank:
        os.kill(os.getpid(), 2)
    return {"score": float(machine.sum([1.0, 2.0, 3.0])[0])}

main(Evaluation(["score"], compute))
"""
    for process in script(ending, eval_every=2):
        finish(process, status=130, seconds=60)
    assert [path.name for path in tmp_path.glob("run/step-*")] == ["step-000002"]


@pytest.mark.parametrize(
    "words, flags, named",
    [(900, {}, "the data, the tokenizer"), (800, {"seed": 1, "lr": 0.1}, "--seed, --lr")],
)
def test_ranks_that_disagree_refuse(words, flags, named, tmp_path):
    (tmp_path / "0.txt").write_text(prose(800, 800), encoding="utf-8")
    (tmp_path / "1.txt").write_text(prose(words, words), encoding="utf-8")
    commands = [
        [
            "train.py",
            *arguments(
                small_flags(tmp_path / f"{n}.txt", tmp_path / f"run{n}", tokenizer="bpe:270", **own)
            ),
        ]
        for n, own in enumerate([{}, flags])
    ]
    for process in two(*commands):
        assert f"ranks 0 and 1 differ in {named};" in finish(process, status=1, seconds=60)[1]
    assert not list(tmp_path.glob("run*"))


def test_a_rank_that_fails_on_its_data_ends_the_wait_for_it(corpus, tmp_path):
    good, bad = (arguments(small_flags(data, tmp_path / "run")) for data in (corpus, "missing"))
    first, second = two(["train.py", *good], ["train.py", *bad])
    assert "missing: no such" in finish(second, status=1, seconds=60)[1]
    assert "another rank has ended" in finish(first, status=1, seconds=60)[1]


COUNT_GRAPHS = """
import torch
graphs, compile = [], torch.compile

def backend(graph, inputs):
    code = graph.print_readable(print_output=False)
    if any(word in code for word in ("layer_norm", "addmm", "attention")):
        is_static = not any(isinstance(x, torch.SymInt) for x in inputs)
        graphs.append((code.count(".layer_norm("), is_static))
    return graph.forward

torch.compile = lambda function, **options: compile(function, backend=backend, **options)
main()
print(graphs)
"""


@pytest.mark.parametrize("shard", [False, True])
def test_two_compiled_ranks_make_one_static_graph_for_all_blocks(shard, script):
    flags = dict(compile=True, shard=shard, precision="bf16", steps=3, eval_every=1, micro_batch=2)
    for process in script(COUNT_GRAPHS, **flags):
        assert finish(process)[0] == "[(2, True)]\n"
